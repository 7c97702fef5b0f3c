#pragma once

#include <ATen/core/Tensor.h>

namespace ampguard::internal {

inline bool is_narrow(at::ScalarType type) { return type == at::kHalf || type == at::kBFloat16; }

// fp32 for fp16 and bf16, and any other type as it is.
inline at::ScalarType wide_type(at::ScalarType type) { return is_narrow(type) ? at::kFloat : type; }

// `tensor` itself unless it is narrow.
inline at::Tensor widened(const at::Tensor& tensor) { return tensor.to(wide_type(tensor.scalar_type())); }

// True of an undefined tensor too. Waits for the device.
inline bool all_finite(const at::Tensor& tensor) {
  if (!tensor.defined() || !(tensor.is_floating_point() || tensor.is_complex())) return true;
  const at::Tensor values = tensor.is_sparse() ? tensor.detach().coalesce().values() : tensor.detach();
  return values.isfinite().all().item<bool>();
}

// `master`, except where `weight` has been written from outside since it was rounded from it.
// The commit kernel applies the same rule as it goes.
inline at::Tensor reconciled(const at::Tensor& master, const at::Tensor& weight) {
  const at::Tensor visible = weight.detach();
  return master.where(master.to(visible.scalar_type()).eq(visible), visible.to(master.scalar_type()));
}

}  // namespace ampguard::internal
