// The weighted sums of several backward passes' gradients, one for each parameter.
#pragma once

#include <unordered_map>

#include "ampguard/optim/internal/sparse_accumulator.h"

namespace ampguard::internal {

struct GradientSums {
  // Moves the parameters' gradients into the sums, times `count`. The sums are fp32 or wider, and apart from the
  // parameters so that a backward pass that fails halfway cannot spoil them.
  void take_gradients(const Tensors& parameters, double count);
  // Adds dense sums that are already weighted, one for each parameter or undefined, and may keep them.
  void add(const Tensors& more);

  // Makes the sums the parameters' gradients.
  void assign_to(const Tensors& parameters) const;

  Tensors sums;
  double total_count = 0;
  std::unordered_map<size_t, SparseAccumulator> rooms;  // for those that are sparse
  bool has_one_batch = false;                           // in all, so that its gradients need not be weighed
};

}  // namespace ampguard::internal
