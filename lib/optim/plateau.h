// ReduceOnPlateau lowers the learning rates when a metric has stopped improving, as PyTorch's ReduceLROnPlateau does.
//
//   ampguard::ReduceOnPlateau plateau(optimizer, {.factor = 0.5, .patience = 2});
//   plateau.step(validation_loss);  // a Trainer that has it as .plateau does this after each validation
//
// A cut lowers the optimizer's base rates, so it works beside a Schedule. Unlike LibTorch's own, this scheduler's state
// can be saved.
#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>

#include <optional>

#include "ampguard/core/stateful.h"

namespace ampguard {

// The options and their defaults are PyTorch's.
struct PlateauOptions {
  double factor = 0.1;
  int64_t patience = 10;  // This many results with no improvement pass without a cut.
  bool higher_is_better = false;
  double threshold = 1e-4;
  bool relative_threshold = true;
  int64_t cooldown = 0;
  double min_lr = 0;
  double eps = 1e-8;  // A change of a rate that is smaller than this is not made.
};

class ReduceOnPlateau : public torch::optim::LRScheduler, public Stateful {
 public:
  explicit ReduceOnPlateau(torch::optim::Optimizer& optimizer, const PlateauOptions& options = {});

  // NaN counts as no improvement.
  void step(double metric);
  // Call this when the earlier results cannot be compared with those to come.
  void forget_best() { best_.reset(); }

  const PlateauOptions& options() const { return options_; }
  int64_t results_seen() const { return results_seen_; }

  NamedTensors state_dict() const override;
  void load_state_dict(const NamedTensors& state) override;

 private:
  std::vector<double> get_lrs() override { return get_current_lrs(); }
  bool improves(double metric) const;

  torch::optim::Optimizer& scheduled_;
  PlateauOptions options_;
  std::optional<double> best_;
  int64_t results_seen_ = 0;
  int64_t bad_results_ = 0;
  int64_t cooldown_left_ = 0;
};

}  // namespace ampguard
