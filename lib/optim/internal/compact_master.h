// A compact master is an fp32 number in two parts: the bf16 weight, and its own low 16 bits as a signed int16. Its bits
// are the sum of the two. These functions do on tensors what kernels/update_rule.inc does in a step.
#pragma once

#include "ampguard/core/internal/precision.h"

namespace ampguard::internal {

inline constexpr int32_t kHalfWayInBf16 = 0x8000;

// The weight is the nearest bf16 number to the finite `master`, with ties away from zero.
inline at::Tensor compact_weight_of(const at::Tensor& master) {
  const at::Tensor limited = master.clamp(-largest_of(at::kBFloat16), largest_of(at::kBFloat16));
  return limited.view(at::kInt).add_(kHalfWayInBf16).bitwise_and_(~0xFFFF).view(at::kFloat).to(at::kBFloat16);
}

// If `weight` is a tie that was rounded towards zero, no 16 bits reach the master, and it loses its last bit.
inline at::Tensor low_bits_of(const at::Tensor& master, const at::Tensor& weight) {
  const at::Tensor bits = master.clamp(-largest_of(at::kBFloat16), largest_of(at::kBFloat16)).view(at::kInt);
  const at::Tensor is_out_of_reach = bits.sub(weight.detach().to(at::kFloat).view(at::kInt)).eq(kHalfWayInBf16);
  return bits.to(at::kShort).masked_fill_(is_out_of_reach, kHalfWayInBf16 - 1);
}

inline at::Tensor master_from(const at::Tensor& low_bits, const at::Tensor& weight) {
  const at::Tensor visible = weight.detach().to(at::kFloat);
  const at::Tensor master = visible.view(at::kInt).add(low_bits).view(at::kFloat);
  return master.where(master.isfinite().logical_and_(visible.isfinite()), visible);
}

}  // namespace ampguard::internal
