// How a fused optimizer keeps the steps that CUDA graphs hold in line with itself. docs/library/cuda_graphs.md has the
// rules.
#include "ampguard/core/internal/graph_capture.h"
#include "ampguard/optim/internal/fused_optimizer.h"

namespace ampguard::internal {

void FusedOptimizer::watch_rate_of(size_t group) {
  torch::optim::OptimizerParamGroup& members = optimizer().param_groups()[group];
  if (dynamic_cast<ExtraGroupOptions*>(&members.options()) == nullptr) members.set_options(settings_of(group).held());
  // Options can be cloned, and so outlive the optimizer.
  dynamic_cast<ExtraGroupOptions&>(members.options()).on_new_rate = [alive = std::weak_ptr(self_), group] {
    if (const auto self = alive.lock()) (*self)->tell_graphs_of(group);
  };
}

void FusedOptimizer::refuse_other_moments(size_t group, const GroupPlan& plan) const {
  if (group < plans_in_graphs_.size() && !plan.has_same_arrays(plans_in_graphs_[group]))
    refuse_while_in_graphs("a change of the moments that a group needs");
}

void FusedOptimizer::tell_graphs_of(size_t group) {
  if (!transaction_.is_in_graphs() || group >= std::min(plans_in_graphs_.size(), optimizer().param_groups().size()))
    return;
  refuse_capture(progress_.device(), "a change of a rate or another option", "Make it between two replays.");
  const GroupPlan plan = settings_of(group).plan();
  refuse_other_moments(group, plan);
  transaction_.send_to_graphs(group, plan.arithmetic);
}

void FusedOptimizer::set_group_settings(size_t group, const GroupSettings& settings) {
  if (transaction_.is_in_graphs())
    refuse_capture(progress_.device(), "set_group_options()", "Call it between two replays.");
  refuse_other_moments(group, settings.plan());
  optimizer().param_groups()[group].set_options(settings.held());
  if (!transaction_.is_in_graphs()) return;
  watch_rate_of(group);
  tell_graphs_of(group);
}

void FusedOptimizer::change_settings(const Settings& settings) {
  settings.check();
  if (settings != settings_) refuse_while_in_graphs("a change of the clipping or the EMA");
  settings_ = settings;
}

}  // namespace ampguard::internal
