// Sums sparse gradients by listing their rows one after another, in room that doubles when it is full. LibTorch's
// add_() copies the whole sum each time.
#pragma once

#include "ampguard/core/types.h"

namespace ampguard::internal {

class SparseAccumulator {
 public:
  // `sum` plus `more`. `sum` keeps its values, but only the latest result can be appended to without a copy.
  at::Tensor appended(const at::Tensor& sum, const at::Tensor& more);

 private:
  at::Tensor indices_;
  at::Tensor values_;
};

}  // namespace ampguard::internal
