// Builds the tables of a Step on the host.
#pragma once

#include <span>
#include <vector>

#include "kernels/step.h"

namespace ampguard::kernels {

// Depends on the tensors' sizes alone, so it outlives gradients that move or go missing.
// Throws std::length_error past 2^31 - 1 chunks, which is CUDA's largest grid.
std::vector<Chunk> make_chunks(std::span<const TensorSlot> tensors);

struct Hyperparameters {
  Rule rule = Rule::kSgd;
  double lr = 0;
  double weight_decay = 0;
  bool maximize = false;
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
};

GroupRule make_group_rule(const Hyperparameters& options);

}  // namespace ampguard::kernels
