// StartOptions records the options with which an optimizer's run began. A load uses them to tell a change that the
// saved run made, which it restores, from a change in the loading program, which wins.
#pragma once

#include "ampguard/core/internal/state.h"

namespace ampguard::internal {

class OptimizerAdapter;
using NamedNumbers = std::vector<std::pair<std::string, double>>;

inline std::vector<double> values_of(const NamedNumbers& numbers) {
  std::vector<double> values;
  for (const auto& [name, value] : numbers) values.push_back(value);
  return values;
}

class StartOptions final : public Part {
 public:
  explicit StartOptions(OptimizerAdapter& adapter) : adapter_(adapter) {}

  // A loop that warms up by hand has changed its rate before the first step, so the options are recorded both when a
  // group is built and at the first step.
  void record_built(size_t group, const NamedNumbers& options);
  bool knows_built(size_t group) const { return built_.contains(group + 1); }
  void record_first_step();
  // The map says, by identity_of(), whether each parameter was frozen at the first step. It is empty before that step.
  const std::unordered_map<const void*, bool>& frozen() const { return frozen_; }

  void save(const StateWriter& out) override;
  // This part has to be checked after the optimizer's own state.
  Restore check(const StateReader& in) override;

 private:
  using Values = std::vector<double>;
  // Index 0 stands for the whole optimizer, and 1 for its first group. A rate is the base rate, before any schedule.
  std::vector<Values> present() const;
  std::unordered_map<const void*, bool> frozen_at_start() const;
  void report_if_replaced(const StateReader& in, size_t index, const Values& in_program);
  void apply(size_t index, const std::map<size_t, double>& changes, const Values& saved_first) const;

  OptimizerAdapter& adapter_;
  std::map<size_t, Values> built_;
  std::map<size_t, Values> at_first_step_;
  std::unordered_map<const void*, bool> frozen_;
};

}  // namespace ampguard::internal
