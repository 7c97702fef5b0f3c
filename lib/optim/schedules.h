// Learning rates as functions of the step. Each sets the rate of the first step as soon as it is built.
//
//   ampguard::WarmupCosine schedule(optimizer, {.warmup = 100, .steps = 10000});
//   if (scaler.step(optimizer).applied()) schedule.step();  // or give it to a Trainer, as .scheduler = &schedule
//
// They take any optimizer, which must outlive them. A group's rate when the schedule first sees it is its base rate.
// After its last step a schedule stays where it is.
#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>

#include <functional>
#include <optional>

#include "ampguard/checkpoint/stateful.h"

namespace ampguard {

// As PyTorch's LambdaLR: step number `step`, from 0, is taken at the base rate times factor(step).
class Schedule : public torch::optim::LRScheduler, public Stateful {
 public:
  using Curve = std::function<double(int64_t step)>;
  Schedule(torch::optim::Optimizer& optimizer, Curve factor);

  int64_t steps_taken() const { return step_count_; }
  // Puts a group that was just added on the schedule. A Trainer calls it before each step.
  void follow_groups();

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
  };
  Schedule(Shape shape, torch::optim::Optimizer& optimizer);

 private:
  std::vector<double> get_lrs() override;
  std::vector<double> rates_at(int64_t step);

  torch::optim::Optimizer& scheduled_;
  Shape shape_;
  std::vector<double> bases_;
};

struct WarmupOptions {
  int64_t warmup = 0;  // steps that rise in a line, from 1 / warmup of the base rate to all of it
  int64_t steps = 0;   // in all, with the warm-up; WarmupConstant needs none
  double end_factor = 0;
  // Takes the first step at rate 0 and reaches the base rate one step later, as the schedules of transformers do.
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

// Those of PyTorch's OneCycleLR, with its defaults.
struct OneCycleOptions {
  int64_t steps = 0;
  std::optional<double> max_lr = std::nullopt;  // unset, each group's base rate
  double pct_start = 0.3;
  bool linear = false;  // in place of cosine
  double div_factor = 25;
  double final_div_factor = 1e4;
  bool three_phase = false;
  bool cycle_momentum = true;  // or Adam's first beta
  double base_momentum = 0.85;
  double max_momentum = 0.95;
};

class OneCycle : public Schedule {
 public:
  OneCycle(torch::optim::Optimizer& optimizer, const OneCycleOptions& options);
};

}  // namespace ampguard
