// combine() makes one optimizer of several, for a Trainer, a GradScaler, a schedule or a Checkpoint.
//
//   const auto [matrices, rest] = ampguard::split_for_muon(model);
//   auto optimizer = ampguard::combine(ampguard::Muon(matrices, {.lr = 0.02}), ampguard::AdamW(rest, {.lr = 3e-3}));
//   optimizer.set_max_grad_norm(1.0);
//
// A step has one loss scale, one norm and one verdict, so all members are stepped or none is. The result takes over the
// members, which therefore have to be temporaries or moved. Its groups are theirs, in order, and a group that is added
// later goes to the last member. No parameter may be in two members.
#pragma once

#include <concepts>
#include <memory>
#include <vector>

#include "ampguard/core/stateful.h"
#include "ampguard/optim/optimizers.h"

namespace ampguard {

// Members that are all ampguard's share one fused step. A clipping threshold or an EMA that one of them has holds for
// all, and two that differ are refused.
class CombinedOptimizer : public Optimizer {
 public:
  template <std::derived_from<Optimizer>... Members>
  // NOLINTNEXTLINE(cppcoreguidelines-missing-std-forward): the base class takes what the members hold.
  explicit CombinedOptimizer(Members&&... members) : Optimizer(std::vector<Optimizer*>{&members...}) {}
};

template <std::derived_from<Optimizer>... Members>
CombinedOptimizer combine(Members&&... members) {
  return CombinedOptimizer(std::forward<Members>(members)...);
}

}  // namespace ampguard
