// Splits inputs along their batch axes and joins outputs along theirs. Both are differentiable.
#pragma once

#include <vector>

#include "ampguard/nn/data_parallel.h"

namespace ampguard::internal {

struct Scattered {
  std::vector<Tensors> inputs;  // for each replica that has rows
  std::vector<double> shares;   // of all rows
  int64_t rows = 0;
};

Scattered scatter(const Tensors& inputs, std::vector<InputLayout> layouts, const std::vector<at::Device>& devices);

Tensors gather(const std::vector<Tensors>& outputs, std::vector<OutputLayout> layouts,
               const std::vector<double>& shares, at::Device device);

}  // namespace ampguard::internal
