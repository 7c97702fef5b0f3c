// The options with which an optimizer's run began. They tell a change that the run has made, which a load brings back,
// from one that the loading program has made, which wins.
#pragma once

#include "ampguard/core/internal/state.h"

namespace ampguard::internal {

class OptimizerAdapter;
using NamedNumbers = std::vector<std::pair<std::string, double>>;

class StartOptions final : public Part {
 public:
  explicit StartOptions(OptimizerAdapter& adapter) : adapter_(adapter) {}

  // A loop that warms up by hand has changed its rate before the first step, so the options at both times count.
  void note_built(size_t group, const NamedNumbers& options);
  bool knows_built(size_t group) const { return built_.contains(group + 1); }
  void note_first_step();
  // By identity_of(), whether each parameter was frozen at the first step. It is empty if no step has been seen.
  const std::unordered_map<const void*, bool>& frozen() const { return frozen_; }

  void save(const StateWriter& out) override;
  // It is checked after the optimizer's own state.
  Restore check(const StateReader& in) override;

 private:
  using Values = std::vector<double>;
  // Index 0 stands for the whole optimizer, and 1 for its first group. A rate is the base rate, before any schedule.
  std::vector<Values> present() const;
  std::unordered_map<const void*, bool> frozen_at_start() const;
  void tell_if_replaced(const StateReader& in, size_t index, const Values& mine);
  void apply(size_t index, const std::map<size_t, double>& changes, const Values& saved_first) const;

  OptimizerAdapter& adapter_;
  std::map<size_t, Values> built_;
  std::map<size_t, Values> at_first_step_;
  std::unordered_map<const void*, bool> frozen_;
};

}  // namespace ampguard::internal
