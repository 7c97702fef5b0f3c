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

namespace internal {
class CombinedAdapter;
}  // namespace internal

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

// With a member that is one of torch::optim's, or a class of your own, the gradients are checked and clipped together,
// and then each member takes its own step. A clipping threshold that one member has holds for all, and two that differ
// are refused. So are LBFGS, and a member that has an EMA, a schedule or shards. docs/library/own_optimizer.md has
// more.
class CombinedStockOptimizer final : public torch::optim::Optimizer {
 public:
  template <std::derived_from<torch::optim::Optimizer>... Members>
  // NOLINTNEXTLINE(cppcoreguidelines-missing-std-forward): the members are moved only once all have been checked.
  explicit CombinedStockOptimizer(Members&&... members)
      : CombinedStockOptimizer(std::vector<Given>{{.optimizer = &members, .move = &moved<Members>}...}) {}

  // The group goes to the last member. Unlike LibTorch's method, this one keeps options of a class of your own.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): LibTorch's method is not virtual.
  void add_param_group(const torch::optim::OptimizerParamGroup& group);
  // A threshold holds from the next step on, and std::nullopt ends that kind of clipping.
  void set_max_grad_norm(std::optional<double> threshold);
  void set_max_grad_value(std::optional<double> threshold);

  // As with ampguard::Optimizer, non-finite gradients skip the step, and it moves the scale that made the gradients.
  at::Tensor step(LossClosure closure = nullptr) override;
  StepResult last_step() const;

  // torch::save and torch::load keep the members' state and masters, and the clipping. A load is whole or not at all.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  friend class internal::CombinedAdapter;
  struct Given {
    torch::optim::Optimizer* optimizer;
    std::unique_ptr<torch::optim::Optimizer> (*move)(torch::optim::Optimizer&);
  };
  explicit CombinedStockOptimizer(const std::vector<Given>& members);

  template <class Member>
  static std::unique_ptr<torch::optim::Optimizer> moved(torch::optim::Optimizer& member) {
    using Holder = std::conditional_t<std::derived_from<Member, ampguard::Optimizer>, CombinedOptimizer, Member>;
    static_assert(std::constructible_from<Holder, Member>,
                  "combine() moves its members, so a class that declares a destructor needs a move constructor too");
    return std::make_unique<Holder>(std::move(dynamic_cast<Member&>(member)));
  }

  std::shared_ptr<internal::CombinedAdapter> adapter_;
};

template <std::derived_from<torch::optim::Optimizer>... Members>
  requires(!(std::derived_from<Members, Optimizer> && ...))
CombinedStockOptimizer combine(Members&&... members) {
  return CombinedStockOptimizer(std::forward<Members>(members)...);
}

}  // namespace ampguard
