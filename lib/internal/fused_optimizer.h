// The state and the step behind ampguard::Optimizer.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "ampguard/internal/parameter_state.h"
#include "ampguard/internal/transaction.h"
#include "ampguard/optim/optimizers.h"

namespace ampguard::internal {

class FusedOptimizer {
 public:
  struct Settings {
    std::optional<double> max_grad_norm;
    std::optional<double> max_grad_value;
    std::optional<double> ema_decay;

    void check() const;
  };

  FusedOptimizer(torch::optim::Optimizer& owner, const Settings& settings);

  // Null for an optimizer that is not one of ours.
  static FusedOptimizer* behind(torch::optim::Optimizer& optimizer);

  void add_group(const NamedTensors& parameters, const GroupSettings& options, const std::string& prefix);

  SharedVerdict step(const Scaling& scaling);
  SharedVerdict step_without_scaler();
  const SharedVerdict& last_verdict() const { return last_verdict_; }

  std::vector<ParameterState>& parameters();
  Names names();
  const Settings& settings() const { return settings_; }
  void enable_ema(double decay);

  NamedTensors state_dict();
  void load_state_dict(const NamedTensors& state);

 private:
  bool matches_groups() const;
  void follow_groups();

  // Its param_groups() are the truth about membership: the base class lets anyone change them.
  torch::optim::Optimizer& owner_;
  Settings settings_;
  std::vector<ParameterState> parameters_;
  std::vector<int64_t> group_of_;
  std::vector<const void*> listed_;  // each group's parameters and then a null, when last followed
  std::unordered_map<const void*, std::string> given_names_;
  at::Tensor progress_;
  Transaction transaction_;
  SharedVerdict last_verdict_;
  Scaling no_scaler_;
};

}  // namespace ampguard::internal
