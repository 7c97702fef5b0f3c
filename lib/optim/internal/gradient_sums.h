// GradientSums accumulates the gradients of several backward passes, as one weighted sum for each parameter.
#pragma once

#include <unordered_map>

#include "ampguard/core/types.h"

namespace ampguard::internal {

// Sums sparse gradients by listing their rows one after another, in a buffer that doubles when it is full. LibTorch's
// add_() would copy the whole sum each time.
class SparseBuffer {
 public:
  // Returns `sum` plus `more`. `sum` keeps its values, but only the latest result can be appended to without a copy.
  at::Tensor appended(const at::Tensor& sum, const at::Tensor& more);

 private:
  at::Tensor indices_;
  at::Tensor values_;
};

struct GradientSums {
  // Moves the parameters' gradients into the sums, times `count`. The sums are fp32 or wider, and apart from the
  // parameters so that a backward pass that fails halfway cannot spoil them.
  void take_gradients(const Tensors& parameters, double count);
  // Adds dense sums that are already weighted, and may keep them. `more` has an entry, which may be undefined, for each
  // parameter.
  void add(const Tensors& more);

  // Makes the sums the parameters' gradients.
  void assign_to(const Tensors& parameters) const;

  Tensors sums;
  double total_count = 0;
  std::unordered_map<size_t, SparseBuffer> sparse_buffers;  // Only the sparse sums have a buffer.
  bool has_one_batch = false;  // The step has a single batch, so its gradients need not be weighted.
};

}  // namespace ampguard::internal
