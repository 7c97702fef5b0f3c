#pragma once

#include <ATen/core/Tensor.h>

namespace ampguard::internal {

inline bool is_narrow(at::ScalarType type) { return type == at::kHalf || type == at::kBFloat16; }

inline bool has_kernel(at::ScalarType type) { return type == at::kFloat || is_narrow(type); }

inline bool can_have_gradient(const at::Tensor& tensor) { return tensor.is_floating_point() || tensor.is_complex(); }

// fp32 for fp16 and bf16, and any other type as it is.
inline at::ScalarType wide_type(at::ScalarType type) { return is_narrow(type) ? at::kFloat : type; }

// `tensor` itself unless it is narrow.
inline at::Tensor widened(const at::Tensor& tensor) { return tensor.to(wide_type(tensor.scalar_type())); }

// True of an undefined tensor too. Waits for the device.
inline bool all_finite(const at::Tensor& tensor) {
  if (!tensor.defined() || !can_have_gradient(tensor)) return true;
  const at::Tensor merged = tensor.is_sparse() ? tensor.detach().coalesce() : tensor.detach();
  return (tensor.layout() == at::kStrided ? merged : merged.values()).isfinite().all().item<bool>();
}

// `master` in a narrow type, at whose largest value it stops.
inline at::Tensor narrowed(const at::Tensor& master, at::ScalarType type) {
  const float largest = type == at::kHalf ? 65504 : 0x1.fep127F;
  return master.clamp(-largest, largest).to(type);
}

// `master`, except where `weight` has been written from outside since it was rounded from it.
// The commit kernel applies the same rule as it goes.
inline at::Tensor reconciled(const at::Tensor& master, const at::Tensor& weight) {
  const at::Tensor visible = weight.detach();
  return master.where(narrowed(master, visible.scalar_type()).eq(visible), visible.to(master.scalar_type()));
}

}  // namespace ampguard::internal
