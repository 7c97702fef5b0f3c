// Deferred tensors, and the functions that write a deferred or an ordinary tensor into another.
//
// A deferred tensor's values are fetched only when they are needed, from a file or from other ranks. So a whole
// checkpoint can be checked without being held in memory. The tensor is on the meta device, where any other use throws.
#pragma once

#include <functional>

#include "ampguard/core/types.h"

namespace ampguard::internal {

struct Fetch {
  std::function<at::Tensor()> whole;
  // `into` is optional. It writes the values into a dense tensor of the same sizes, without holding all of them.
  std::function<void(const at::Tensor&)> into = nullptr;
};

at::Tensor deferred(at::IntArrayRef sizes, at::ScalarType type, Fetch fetch);
bool is_deferred(const at::Tensor& tensor);

// The functions below also take ordinary tensors. Each call fetches a deferred tensor anew.
at::Tensor fetched(const at::Tensor& tensor);
void copy_values(const at::Tensor& to, const at::Tensor& from);
// fit_for() returns `values` in `tensor`'s layout and type. It throws whatever overwriting `tensor` could throw, except
// for a lack of memory. Deferred values that already fit stay deferred.
at::Tensor fit_for(const at::Tensor& tensor, const at::Tensor& values);
// overwrite_buffer() writes in place if it can, but also handles a buffer that is resized, expanded or sparse.
void overwrite_buffer(const at::Tensor& buffer, const at::Tensor& values);

// `visit` is called with matching views of tensors of the same sizes, in row-major order. The views are so small that
// temporaries of their size do not matter.
void for_each_slice(const Tensors& alike, const std::function<void(const Tensors&)>& visit);

}  // namespace ampguard::internal
