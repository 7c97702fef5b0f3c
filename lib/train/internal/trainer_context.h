// A Trainer's components share the objects and options that it was built from. They keep none of their own state here,
// apart from the flags that refuse calls at the wrong time.
#pragma once

#include "ampguard/amp/internal/evaluate.h"
#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/diagnose/internal/failure_folder.h"
#include "ampguard/distributed/internal/buffer_rule_table.h"
#include "ampguard/optim/internal/optimizer_adapter.h"
#include "ampguard/train/trainer.h"

namespace ampguard::internal {

// A SavedOption shapes training, so it goes into checkpoints and has to be equal on all ranks. -1 stands for unset.
struct SavedOption {
  SavedOption(const char* its_name, double its_value, bool LoadOptions::* option = nullptr)
      : name(its_name), value(its_value), may_differ_with(option) {}
  std::string name;
  double value;
  bool LoadOptions::* may_differ_with;  // If this is null, a load never accepts another value.
};

struct TrainerContext {
  // The constructor throws for options that are out of range or do not go together.
  TrainerContext(torch::nn::Module& trained, torch::optim::Optimizer& stepped, LossFunction loss,
                 const TrainerOptions& given);

  std::optional<Loss> evaluate(const Batch& batch) const {
    return internal::evaluate(loss_function, batch, device, options.precision);
  }
  Tensors parameters() const { return parameters_of(optimizer); }
  std::vector<double> rates() const;
  std::vector<SavedOption> saved_options() const;
  // Tells whether `parameter` belongs to one of TrainerOptions::wrapped, and so is sharded itself.
  bool is_wrapped(const at::Tensor& parameter) const;
  // Returns the ReduceOnPlateau that was given as `plateau` or as `scheduler`, or null.
  ReduceOnPlateau* plateau() const;

  // While the result lives, calls that would train, save or load are refused as coming from `what`.
  [[nodiscard]] ScopeGuard forbid_reentry(const char* what) {
    return ScopeGuard([this, outer = std::exchange(busy_with, what)] { busy_with = outer; });
  }
  // Both checks throw unless the Trainer can take such a call now.
  void check_ready_for(const char* call) const;
  void check_ready_for_a_load() const;

  torch::nn::Module& model;
  torch::optim::Optimizer& optimizer;
  LossFunction loss_function;
  TrainerOptions options;
  at::Device device;
  std::shared_ptr<LossScale> loss_scale;
  GradScaler scaler{loss_scale};  // This is the public view of `loss_scale`.
  std::shared_ptr<OptimizerAdapter> adapter;
  BufferRuleTable buffer_rules;
  ControlPlane alone;  // One process is a group of one rank.
  ControlPlane& control_plane;
  std::unique_ptr<FailureFolder> failure_folder;  // This is null without record_failures_to.
  bool has_sync_batch_norm = false;               // This is set if the model has a SyncBatchNorm.

  const char* busy_with = nullptr;
  bool is_fitting = false;
  bool load_failed_midway = false;
};

}  // namespace ampguard::internal
