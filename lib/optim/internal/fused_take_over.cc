// This file joins several fused optimizers into one. Each group has its own update rule, so nothing else has to know.
#include <ATen/ops/cat.h>

#include "ampguard/optim/internal/fused_optimizer.h"

namespace ampguard::internal {
namespace {

void take_shared_setting(const char* name, std::optional<double>& shared, std::optional<double> own) {
  TORCH_CHECK_VALUE(!shared || !own || shared == own, "ampguard: combined optimizers have one ", name, ", but one has ",
                    shared.value_or(0), " and another ", own.value_or(0));
  if (own) shared = own;
}

}  // namespace

void FusedOptimizer::take_over(const std::vector<Optimizer*>& members) {
  Tensors progress;
  for (Optimizer* each : members) {
    FusedOptimizer& member = behind(*each);
    member.follow_groups();
    member.refuse_while_in_graphs("combine()");
    TORCH_CHECK_VALUE(
        !member.rates().has_a_schedule() && !member.shards().are_split() && member.step_observer().expired(),
        "ampguard: an optimizer that is combined already has a schedule, shards or a FailureRecorder. "
        "Combine the optimizers first, and give those the result.");
    take_shared_setting("max_grad_norm", settings_.clipping.max_norm, member.clipping().max_norm);
    take_shared_setting("max_grad_value", settings_.clipping.max_value, member.clipping().max_value);
    take_shared_setting("decay of the EMA", settings_.ema_decay, member.settings_.ema_decay);

    const size_t taken_before = parameters_.size();
    auto& groups = optimizer().param_groups();
    for (size_t group = 0; group < each->param_groups().size(); ++group) {
      const Tensors& listed = each->param_groups()[group].params();
      for (size_t position = 0; position < listed.size(); ++position) {
        const size_t index = member.index_.by_identity.at(identity_of(listed[position]));
        // A tied parameter is listed again after it has been taken.
        if (index < parameters_.size() - taken_before) continue;
        ParameterState parameter = member.parameters_[index];
        if (parameter.name() == positional_name(group, position))
          parameter.rename(positional_name(groups.size(), position));
        index_.check_is_new(parameter, parameters_);
        index_.insert(parameter, parameters_.size());
        parameters_.push_back(std::move(parameter));
      }
      start_options().record_built(groups.size(), member.options_of(group));
      groups.emplace_back(listed, member.settings_of(group).to_stock());
    }
    if (!member.parameters_.empty()) progress.push_back(member.progress_.to(parameters_.front().weight().device()));
    averaged_while_frozen_.insert(member.averaged_while_frozen_.begin(), member.averaged_while_frozen_.end());
  }
  if (!progress.empty()) progress_ = at::cat(progress);
  follow_groups();
  for (Optimizer* each : members) {
    inherit_from(behind(*each));
    each->param_groups().clear();
    behind(*each).follow_groups();
  }
}

}  // namespace ampguard::internal
