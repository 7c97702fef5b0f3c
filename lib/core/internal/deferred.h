// A tensor whose values are fetched only when they are needed, from a file or from other ranks. So a whole checkpoint
// can be listed and checked without being held in memory. It is on the meta device, where any other use of it throws.
#pragma once

#include <functional>

#include "ampguard/core/types.h"

namespace ampguard::internal {

struct Fetch {
  std::function<at::Tensor()> whole;
  // Optional: writes the values into a dense tensor of the same sizes, without ever holding all of them.
  std::function<void(const at::Tensor&)> into = nullptr;
};

at::Tensor deferred(at::IntArrayRef sizes, at::ScalarType type, Fetch fetch);
bool is_deferred(const at::Tensor& tensor);

// These two take any tensor. Each call fetches a deferred one anew.
at::Tensor fetched(const at::Tensor& tensor);
void copy_values(const at::Tensor& to, const at::Tensor& from);

// Calls `visit` with matching views of tensors of the same sizes, in row-major order. The views are small enough for
// temporaries of their size not to count.
void for_each_slice(const Tensors& alike, const std::function<void(const Tensors&)>& visit);

}  // namespace ampguard::internal
