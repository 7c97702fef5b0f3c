// scatter() splits inputs along their batch axes, and gather() joins outputs along theirs. Both are differentiable.
#pragma once

#include <vector>

#include "ampguard/nn/data_parallel.h"

namespace ampguard::internal {

struct Scattered {
  std::vector<Tensors> inputs;  // Only the replicas that have rows get inputs.
  std::vector<double> shares;   // Each of those replicas has this share of all rows.
  int64_t rows = 0;
};

Scattered scatter(const Tensors& inputs, std::vector<InputLayout> layouts, const std::vector<at::Device>& devices);

Tensors gather(const std::vector<Tensors>& outputs, std::vector<OutputLayout> layouts,
               const std::vector<double>& shares, at::Device device);

}  // namespace ampguard::internal
