// A schedule makes the learning rate a function of the step. It sets the rate of the first step as soon as it is built.
//
//   ampguard::WarmupCosine schedule(optimizer, {.warmup = 100, .steps = 10000});
//   scaler.step(optimizer);
//   schedule.step();  // or give it to a Trainer, as .scheduler = &schedule
//
// A schedule takes any optimizer, which must outlive it and which keeps the base rates. A rate is its base times the
// factor of each schedule. A plateau's cut, or one by hand, lowers the base. step() counts applied steps: it does
// nothing if the optimizer has only skipped steps since the last call, and to learn that it waits for the device.
//
// StepDecay and ExponentialDecay multiply with the schedules that are there. Any other starts from the base rates and
// replaces them, unless it is chained to them. After its last step a schedule stays where it is.
#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>

#include <functional>
#include <memory>
#include <optional>

#include "ampguard/core/stateful.h"

namespace ampguard {

namespace internal {
class OptimizerAdapter;
struct RateFactor;
}  // namespace internal

// As with PyTorch's LambdaLR, step number `step`, from 0, is taken at the base rate times factor(step).
class Schedule : public torch::optim::LRScheduler, public Stateful {
 public:
  using Curve = std::function<double(int64_t step)>;
  Schedule(torch::optim::Optimizer& optimizer, Curve factor);

  int64_t steps_taken() const { return step_count_; }
  // Puts a group that was just added on the schedule. Any step that ampguard takes does so too.
  void follow_groups();
  // Moves the schedule on by one step, even if the optimizer's steps were skipped.
  void advance();
  // After this call both factors count. This schedule steps, saves and loads `other`, which must outlive it.
  void chain(Schedule& other);

  NamedTensors state_dict() const override;
  // Throws if `state` is from a schedule of another shape.
  void load_state_dict(const NamedTensors& state) override;
  // Goes to that step with this schedule's own shape and base rates. `bases` are for groups that it has not seen yet.
  void go_to(int64_t step, const std::vector<double>& bases = {});

 protected:
  struct Shape {
    std::string description;
    Curve factor;
    Curve momentum = nullptr;
    std::optional<double> base = std::nullopt;
    bool starts_afresh = true;
  };
  Schedule(Shape shape, torch::optim::Optimizer& optimizer);

 private:
  std::vector<double> get_lrs() override;
  void set_factors(int64_t step);
  std::pair<int64_t, int64_t> steps_and_applied_steps() const;

  torch::optim::Optimizer& scheduled_;
  Shape shape_;
  std::shared_ptr<internal::OptimizerAdapter> adapter_;
  std::shared_ptr<internal::RateFactor> factor_;
  std::vector<Schedule*> chained_;
  std::pair<int64_t, int64_t> steps_seen_;
  bool took_in_a_change_ = false;  // The last step found that something else had changed the rates.
};

struct WarmupOptions {
  int64_t warmup = 0;  // Over this many steps the rate rises in a line, from 1 / warmup of the base rate to all of it.
  int64_t steps = 0;   // This counts all steps, with the warm-up. WarmupConstant does not need it.
  double end_factor = 0;
  // If this is set, the first step is at rate 0 and the base rate is reached one step later, as in the schedules of the
  // transformers library.
  bool from_zero = false;
};

class WarmupCosine : public Schedule {
 public:
  WarmupCosine(torch::optim::Optimizer& optimizer, const WarmupOptions& options);
};

class WarmupLinear : public Schedule {
 public:
  WarmupLinear(torch::optim::Optimizer& optimizer, const WarmupOptions& options);
};

class WarmupConstant : public Schedule {
 public:
  WarmupConstant(torch::optim::Optimizer& optimizer, const WarmupOptions& options);
};

struct StepDecayOptions {
  int64_t step_size = 0;
  double gamma = 0.1;
};

// As with PyTorch's StepLR, the rate is multiplied by `gamma` after every `step_size` steps.
class StepDecay : public Schedule {
 public:
  StepDecay(torch::optim::Optimizer& optimizer, const StepDecayOptions& options);
};

// As with PyTorch's ExponentialLR, the rate is multiplied by `gamma` after each step.
class ExponentialDecay : public StepDecay {
 public:
  ExponentialDecay(torch::optim::Optimizer& optimizer, double gamma)
      : StepDecay(optimizer, {.step_size = 1, .gamma = gamma}) {}
};

// The options and their defaults are those of PyTorch's OneCycleLR.
struct OneCycleOptions {
  int64_t steps = 0;
  std::optional<double> max_lr = std::nullopt;  // If this is unset, each group peaks at its base rate.
  double pct_start = 0.3;
  bool linear = false;  // The rate anneals along lines in place of cosines.
  double div_factor = 25;
  double final_div_factor = 1e4;
  bool three_phase = false;
  bool cycle_momentum = true;  // For Adam, the first beta is the momentum.
  double base_momentum = 0.85;
  double max_momentum = 0.95;
};

class OneCycle : public Schedule {
 public:
  OneCycle(torch::optim::Optimizer& optimizer, const OneCycleOptions& options);
};

}  // namespace ampguard
