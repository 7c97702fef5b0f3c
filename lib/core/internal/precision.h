// Helpers for the floating-point types. A "narrow" type is fp16 or bf16.
#pragma once

#include <ATen/core/Tensor.h>

namespace ampguard::internal {

inline bool is_narrow(at::ScalarType type) { return type == at::kHalf || type == at::kBFloat16; }

inline bool has_kernel(at::ScalarType type) { return type == at::kFloat || is_narrow(type); }

inline bool can_have_gradient(const at::Tensor& tensor) { return tensor.is_floating_point() || tensor.is_complex(); }

// A narrow type widens to fp32, and any other type stays as it is.
inline at::ScalarType wide_type(at::ScalarType type) { return is_narrow(type) ? at::kFloat : type; }

inline at::Tensor widened(const at::Tensor& tensor) { return tensor.to(wide_type(tensor.scalar_type())); }

// all_finite() is true of an undefined tensor. It waits for the device.
inline bool all_finite(const at::Tensor& tensor) {
  if (!tensor.defined() || !can_have_gradient(tensor)) return true;
  const at::Tensor merged = tensor.is_sparse() ? tensor.detach().coalesce() : tensor.detach();
  return (tensor.layout() == at::kStrided ? merged : merged.values()).isfinite().all().item<bool>();
}

inline double largest_of(at::ScalarType narrow_type) { return narrow_type == at::kHalf ? 65504 : 0x1.fep127; }

// narrowed() casts `master` to a narrow type, and saturates at that type's largest value.
inline at::Tensor narrowed(const at::Tensor& master, at::ScalarType type) {
  return master.clamp(-largest_of(type), largest_of(type)).to(type);
}

// reconciled() returns `master`, except where the program has written to `weight` since that was rounded from `master`.
// A tie may have been rounded either way. The commit kernel applies the same rule as it goes.
inline at::Tensor reconciled(const at::Tensor& master, const at::Tensor& weight) {
  const double largest = largest_of(weight.scalar_type());
  const at::Tensor visible = weight.detach().to(master.scalar_type());
  const at::Tensor limited = master.clamp(-largest, largest);
  const at::Tensor rounded = limited.to(weight.scalar_type());
  return master.where(rounded.eq(visible).logical_or_(limited.sub(rounded).add_(limited).eq(visible)), visible);
}

}  // namespace ampguard::internal
