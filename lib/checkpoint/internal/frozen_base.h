// A model's base is what its frozen parameters held when a Checkpoint got it. A program that resumes builds that again,
// so a file may leave out each parameter that still has those values. Only the values decide, because a write through
// data() leaves no other trace.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <map>

#include "ampguard/core/internal/state.h"
#include "ampguard/distributed/internal/control_plane.h"

namespace ampguard::internal {

class FrozenBase {
 public:
  using Hashes = std::map<std::string, std::vector<int64_t>>;

  // If modules are wrapped, every rank has to make this call.
  explicit FrozenBase(const torch::nn::Module& model);

  // Once training has begun, a frozen parameter may hold its work, so a base that is recorded later does not count.
  static bool has_begun(torch::optim::Optimizer& optimizer);
  void forget() { hashes_.clear(); }

  // Returns the parameters that a save leaves out. All ranks call this, and get the same names.
  Hashes unchanged(ControlPlane& control_plane);
  // A weight that a load brings may be a run's work even if the model had those values already, as under an earlier
  // Trainer. The result takes such weights out of the base. The readers are those of the model and of its ModelFlags.
  Part::Restore check(const StateReader& weights, const StateReader& flags);

 private:
  const torch::nn::Module& model_;
  Hashes hashes_;
  bool has_warned_ = false;
};

}  // namespace ampguard::internal
