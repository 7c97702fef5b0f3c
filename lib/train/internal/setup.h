// What a Trainer was built from. Each of its components can see this, and none keeps any state of the run here.
#pragma once

#include "ampguard/amp/internal/evaluate.h"
#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/train/internal/parallel_plan.h"
#include "ampguard/train/trainer.h"

namespace ampguard::internal {

struct Setup {
  // Throws for options that are out of range, or that do not go together.
  Setup(torch::nn::Module& trained, torch::optim::Optimizer& stepped, LossFunction loss, const TrainerOptions& given);

  std::optional<Loss> evaluate(const Batch& batch) const {
    return internal::evaluate(loss_function, batch, device, options.precision);
  }
  Tensors parameters() const { return parameters_of(optimizer); }
  std::vector<double> rates() const;
  ParallelPlan parallel_plan() const;
  // It is null if the Trainer has none, as `plateau` or as `scheduler`.
  ReduceOnPlateau* plateau() const;

  // While the result lives, the user's code that `what` names cannot call what would change the run under it.
  [[nodiscard]] ScopeGuard inside(const char* what) {
    return ScopeGuard([this, outer = std::exchange(running, what)] { running = outer; });
  }
  // These throw unless the run can take such a call now.
  void check_ready_for(const char* call) const;
  void check_ready_for_a_load() const;

  torch::nn::Module& model;
  torch::optim::Optimizer& optimizer;
  LossFunction loss_function;
  TrainerOptions options;
  at::Device device;
  std::shared_ptr<LossScale> loss_scale;
  GradScaler scaler{loss_scale};  // the program's view of it
  std::shared_ptr<OptimizerAdapter> adapter;
  BufferRuleTable buffer_rules;
  ControlPlane alone;
  ControlPlane& control_plane;
  bool shares_statistics = false;  // the model has a SyncBatchNorm

  const char* running = nullptr;
  bool is_fitting = false;
  bool load_was_torn = false;
};

}  // namespace ampguard::internal
