// Muon's directions are orthogonalized here, between the kernel that writes them and the one that commits the step.
#pragma once

#include <span>

#include "ampguard/optim/optimizers.h"

namespace ampguard {
class Ranks;
}

namespace ampguard::internal {

class Shards;

struct Orthogonalization {
  std::array<double, 3> coefficients = {};
  int64_t steps = 0;
  double eps = 0;
  AdjustLr adjust_lr_fn = AdjustLr::kOriginal;

  double lr_factor(at::IntArrayRef sizes) const;
  bool operator==(const Orthogonalization&) const = default;
};

// Muon's parameters have 2 axes, or the 4 of a convolution. With 3 nothing says whether they are filters or a stack.
inline bool is_muon_matrix(const at::Tensor& parameter) { return parameter.dim() == 2 || parameter.dim() == 4; }
void check_is_muon_matrix(const at::Tensor& parameter, const std::string& name);

struct MuonDirection {
  at::Tensor local;       // This is in bf16, and shaped like the parameter or like this rank's shard of it.
  at::IntArrayRef sizes;  // These are the parameter's.
  Orthogonalization how;
};

// Replaces each direction with the orthogonalization of its whole matrix. With `ranks` the call is collective.
void orthogonalize(std::span<const MuonDirection> directions, Shards& shards, Ranks* ranks);

}  // namespace ampguard::internal
