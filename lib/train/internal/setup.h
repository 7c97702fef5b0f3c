// What a Trainer was built from, which every part of it can see, and the options on which its course depends.
#pragma once

#include "ampguard/amp/internal/evaluate.h"
#include "ampguard/base/internal/on_exit.h"
#include "ampguard/buffers/internal/rule_book.h"
#include "ampguard/optim/internal/stepper.h"
#include "ampguard/train/trainer.h"

namespace ampguard::internal {

// Of each option, between ranks.
inline constexpr int kDigitsCompared = 15;

struct Setup {
  // Throws for options that are out of range.
  Setup(torch::nn::Module& trained, torch::optim::Optimizer& stepped, LossFunction loss, const TrainerOptions& given);

  // On gradients that carry the scale and are a sum over `count`, unless show_gradients() has divided them.
  StepResult step(double count, const at::Tensor& only_if_finite);
  std::optional<Loss> evaluate(const Batch& batch) const {
    return internal::evaluate(loss_function, batch, device, options.precision);
  }
  // Collective, and nothing without a before_step. Unscales the gradients of `holders`, and calls it if they are finite
  // on every rank, as `only_if_finite` has to be if it is defined.
  void show_gradients(const Tensors& holders, double count, const at::Tensor& only_if_finite);
  std::vector<double> rates() const;
  NamedTensors local_buffers() const;
  // While the result lives, the user's code that `what` names cannot call what would change the run under it.
  [[nodiscard]] OnExit inside(const char* what) {
    return OnExit([this, outer = std::exchange(running, what)] { running = outer; });
  }
  // Those that a checkpoint has to agree with. -1 stands for unset.
  struct Binding {
    Binding(const char* its_name, double now, bool LoadOptions::* option = nullptr)
        : name(its_name), value(now), loosened_by(option) {}
    std::string name;
    double value;
    bool LoadOptions::* loosened_by;
  };
  std::vector<Binding> binding_options() const;
  // All that ranks have to agree on, a line each, such that "rank 1 has <line>" reads well.
  std::string description() const;

  torch::nn::Module& model;
  torch::optim::Optimizer& optimizer;
  LossFunction loss_function;
  TrainerOptions options;
  at::Device device;
  std::shared_ptr<LossScale> loss_scale;
  GradScaler scaler{loss_scale};  // the program's view of it
  std::shared_ptr<Stepper> stepper;
  Transaction inspection;  // of the gradients that before_step is to see
  RuleBook buffer_rules;
  Meetings alone;
  Meetings& meetings;
  bool shares_statistics = false;  // the model has a SyncBatchNorm
  const char* running = nullptr;
};

}  // namespace ampguard::internal
