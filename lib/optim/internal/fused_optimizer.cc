#include "ampguard/optim/internal/fused_optimizer.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/device_access.h"
#include "ampguard/core/internal/graph_capture.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/io/internal/parameter_registry.h"
#include "ampguard/optim/internal/unspent_gradients.h"

namespace ampguard::internal {

void FusedOptimizer::Settings::check() const {
  clipping.checked();
  if (ema_decay) check_fraction("the EMA's decay", *ema_decay);
}

FusedOptimizer::FusedOptimizer(torch::optim::Optimizer& owner, const Settings& settings)
    : OptimizerAdapter(owner), settings_(settings), progress_(at::zeros({0, kCountsEach}, at::kLong)) {
  settings.check();
}

void FusedOptimizer::Roster::check_newcomer(const ParameterState& parameter,
                                            const std::vector<ParameterState>& listed) const {
  const std::string& name = parameter.name();
  const auto same = by_identity.find(identity_of(parameter.parameter()));
  TORCH_CHECK_VALUE(same == by_identity.end(), "ampguard: parameter '", name, "' is already in a group, as '",
                    listed[same->second].name(), "'");
  TORCH_CHECK_VALUE(!by_name.contains(name), "ampguard: two parameters are named '", name,
                    "'; give add_group() a prefix");
  by_memory.check_apart(parameter.weight(), name);
}

void FusedOptimizer::Roster::enter(const ParameterState& parameter, size_t index) {
  by_identity[identity_of(parameter.parameter())] = index;
  by_name[parameter.name()] = index;
  by_memory.enter(parameter.weight(), parameter.name());
}

void FusedOptimizer::keep_master_of_parameter(size_t index) {
  // By its index, which outlasts a move of the vector.
  const auto set = [this, index](const at::Tensor& values) { parameters_[index].set_master(values, shards()); };
  const auto before_a_cast = [this, index] {
    refuse_while_in_graphs("a cast of the weights");
    const ParameterState& parameter = parameters_[index];
    const bool has_master = parameter.array(ParameterState::kMaster).defined() && !shards().are_split();
    return has_master ? parameter.precise_weight(shards()) : at::Tensor();
  };
  master_entries_.push_back(
      register_master_hooks(parameters_[index].parameter(), {.set = set, .before_a_cast = before_a_cast}));
}

// It looks at the new parameters alone, so that a group for each of many tensors takes time in proportion.
void FusedOptimizer::add_group(const NamedTensors& parameters, const GroupSettings& options,
                               const std::string& prefix) {
  std::vector<ParameterState> added;
  Roster among_themselves;
  Tensors members;
  for (const auto& item : parameters) {
    TORCH_CHECK_VALUE(item.value().defined(), "ampguard: parameter '", item.key(), "' is undefined");
    if (!can_have_gradient(*item)) continue;  // quantised codes, say
    // A tied parameter is listed under each of its names, and counts once, under the first.
    if (among_themselves.by_identity.contains(identity_of(*item))) continue;
    ParameterState parameter(prefix + item.key(), members.emplace_back(*item));
    parameter.shard(shards());
    among_themselves.check_newcomer(parameter, added);
    among_themselves.enter(parameter, added.size());
    added.push_back(std::move(parameter));
  }
  const auto check_newcomers = [&] {
    for (const ParameterState& parameter : added) roster_.check_newcomer(parameter, parameters_);
  };
  // The program may have taken a parameter out of its group since the last look.
  if (optimizer().param_groups().size() != group_count_ || error_of(check_newcomers)) {
    follow_groups();
    check_newcomers();
  }

  refuse_while_in_graphs("a change of the parameter groups");
  optimizer().param_groups().emplace_back(std::move(members), options.held());
  for (ParameterState& parameter : added) {
    roster_.enter(parameter, parameters_.size());
    parameters_.push_back(std::move(parameter));
    keep_master_of_parameter(parameters_.size() - 1);
  }
  start_options().note_built(optimizer().param_groups().size() - 1, options.numbers());
  ++group_count_;
  has_new_groups_ = true;
}

bool FusedOptimizer::matches_groups() const {
  size_t next = 0;
  const auto next_is = [&](const void* identity) {
    ++next;
    return next <= listed_.size() && listed_[next - 1] == identity;
  };
  for (const auto& group : optimizer().param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (!next_is(identity_of(parameter))) return false;
    }
    if (!next_is(nullptr)) return false;
  }
  return next == listed_.size();
}

void FusedOptimizer::mark_state() {
  for (; marked_ < parameters_.size(); ++marked_) {
    optimizer().state()[key_in_state(parameters_[marked_].parameter())] =
        GroupSettings::of(optimizer(), optimizer().defaults()).rule().twin.empty_state();
  }
}

void FusedOptimizer::forget_unmarked_state() {
  if (optimizer().state().size() == marked_) return;
  for (size_t index = 0; index < marked_; ++index) {
    if (optimizer().state().count(key_in_state(parameters_[index].parameter())) > 0) continue;
    refuse_while_in_graphs("a reset of the optimizer's state");
    for (const auto moment :
         {ParameterState::kFirstMoment, ParameterState::kSecondMoment, ParameterState::kMaxSecondMoment}) {
      parameters_[index].set_array(moment, {});
    }
    for (const Count count : {kSteps, kFirstMomentBegun}) progress_[static_cast<int64_t>(index)][count].zero_();
  }
  marked_ = 0;
  optimizer().state().clear();
  mark_state();
}

void FusedOptimizer::follow_groups() {
  forget_unmarked_state();
  if (!has_new_groups_ && matches_groups()) return;

  std::vector<ParameterState> parameters;
  Roster roster;
  std::vector<int64_t> group_of;
  std::vector<const void*> listed;
  std::vector<std::string> names;
  std::vector<int64_t> progress_rows;
  const int64_t fresh_row = progress_.size(0);
  for (size_t group = 0; group < optimizer().param_groups().size(); ++group) {
    const Tensors& members = optimizer().param_groups()[group].params();
    for (size_t position = 0; position < members.size(); ++position) {
      const void* identity = listed.emplace_back(identity_of(members[position]));
      if (roster.by_identity.contains(identity)) continue;
      const auto old = roster_.by_identity.find(identity);
      const bool is_new = old == roster_.by_identity.end();
      ParameterState parameter =
          is_new ? ParameterState(positional_name(group, position), members[position]) : parameters_[old->second];
      if (is_new) parameter.shard(shards());
      roster.check_newcomer(parameter, parameters);
      roster.enter(parameter, parameters.size());
      names.push_back(parameter.name());
      parameters.push_back(std::move(parameter));
      progress_rows.push_back(is_new ? fresh_row : std::min(static_cast<int64_t>(old->second), fresh_row));
      group_of.push_back(static_cast<int64_t>(group));
    }
    listed.push_back(nullptr);
  }

  // On the device, where the counts are, so that the step which follows has no copy to wait for.
  const at::Device device = parameters.empty() ? progress_.device() : parameters.front().weight().device();
  refuse_capture(device, kFirstStep, kWarmUp);
  refuse_while_in_graphs("a change of the parameter groups");
  const at::Tensor rows = at::empty({std::ssize(progress_rows)}, at::device(device).dtype(at::kLong));
  upload(rows, progress_rows.data(), rows.nbytes());
  progress_ = at::cat({progress_.to(device), rows.new_zeros({1, kCountsEach})}).index_select(0, rows);
  parameters_ = std::move(parameters);
  roster_ = std::move(roster);
  master_entries_.clear();
  for (size_t index = 0; index < parameters_.size(); ++index) keep_master_of_parameter(index);
  group_of_ = std::move(group_of);
  listed_ = std::move(listed);
  group_count_ = optimizer().param_groups().size();
  has_new_groups_ = false;
  transaction_.names = std::make_shared<const std::vector<std::string>>(std::move(names));
  if (std::exchange(marked_, 0) == 0) return;
  optimizer().state().clear();
  mark_state();
}

std::vector<ParameterState>& FusedOptimizer::parameters() {
  follow_groups();
  return parameters_;
}

SharedNames FusedOptimizer::names() {
  follow_groups();
  return transaction_.names;
}

void FusedOptimizer::fill_listing() {
  follow_groups();
  for (size_t index = 0; index < parameters_.size(); ++index) {
    ParameterState::prefetch_ahead(std::span(parameters_).subspan(index));
    listing().parameters.push_back(parameters_[index].parameter());
    listing().states.push_back(parameters_[index].gradient_state().get());
  }
}

void FusedOptimizer::shard(Sharding sharding) {
  refuse_while_in_graphs("sharding");
  // Before any look at the groups, because the parameters of wrapped modules have no memory any more.
  for (ParameterState& parameter : parameters_) parameter.shard(*sharding.shards);
  OptimizerAdapter::shard(std::move(sharding));
  follow_groups();
}

at::Tensor FusedOptimizer::share_decision(const at::Tensor& mine) const {
  // A rank that has failed on its way here says so now, while nothing has been written.
  deciders_->control_plane().exchange(SyncPoint::kStep);
  if (!shards().are_split()) {
    // All have the same gradients, but processors of different kinds would add up their norm in different orders.
    deciders_->collectives().broadcast(mine, 0).wait_on_stream();
    return mine;
  }
  at::Tensor all = mine.new_empty({mine.numel() * deciders_->size()});
  deciders_->collectives().all_gather(all, mine).wait_on_stream();
  return all;
}

SharedDecision FusedOptimizer::step(const ScaleInputs& scaling) {
  TORCH_CHECK(!shards().are_split() || deciders_ != nullptr,
              "ampguard: a sharded optimizer is stepped only by a Trainer on its ranks");
  const at::NoGradGuard no_grad;
  follow_groups();
  start_options().note_first_step();
  std::vector<GroupPlan> groups;
  transaction_.groups.clear();
  for (size_t group = 0; group < optimizer().param_groups().size(); ++group) {
    transaction_.groups.push_back(groups.emplace_back(settings_of(group).plan()).arithmetic);
  }

  ParameterState::Filling filling{.stream = current_stream(scaling.device),
                                  .averaging = settings_.ema_decay.has_value()};
  const bool is_captured = capture_on(scaling.device) != 0;
  transaction_.tensors.resize(parameters_.size());
  for (size_t index = 0; index < parameters_.size(); ++index) {
    ParameterState::prefetch_ahead(std::span(parameters_).subspan(index));
    kernels::TensorSlot& slot = transaction_.tensors[index];
    slot = {.group = static_cast<int32_t>(group_of_[index])};
    parameters_[index].fill(slot, groups[slot.group], filling);
    // A frozen weight is its own average. If it is trained later, the average goes on from there and does not begin
    // anew.
    if (filling.averaging && slot.average == nullptr &&
        averaged_while_frozen_.insert(identity_of(parameters_[index].parameter())).second)
      progress_[static_cast<int64_t>(index)][kAveraged].clamp_min_(1);
  }
  if (is_captured) plans_in_graphs_ = groups;
  for (size_t group = 0; group < groups.size() && (is_captured || transaction_.is_in_graphs()); ++group) {
    watch_rate_of(group);
    // The options may have been written in a way that nothing could notice.
    if (!is_captured) tell_graphs_of(group);
  }

  progress_ = progress_.to(scaling.device);
  Update update{.progress = progress_,
                .max_norm = settings_.clipping.max_norm.value_or(0),
                .max_value = settings_.clipping.max_value.value_or(0),
                .one_minus_ema_decay = 1 - settings_.ema_decay.value_or(0)};
  if (deciders_ != nullptr) update.share = [this](const at::Tensor& mine) { return share_decision(mine); };
  mark_state();
  return transaction_.run(scaling, update);
}

void FusedOptimizer::step_by_itself() {
  UnspentGradients gradients(optimizer(), /*allows_unscaled_fp16=*/false);
  const at::Device device = parameters_.empty() ? at::kCPU : resolve_device(parameters_.front().weight().device());
  std::shared_ptr<LossScale> scale = gradients.scale();
  if (!scale || scale->device() != device) {
    if (!no_scaler_ || no_scaler_->device() != device)
      no_scaler_ = std::make_shared<LossScale>(device, GradScalerOptions{.enabled = false});
    scale = no_scaler_;
  }
  scale->step_and_update([&](const ScaleInputs& scaling) { return gradients.step(scaling); });
}

}  // namespace ampguard::internal
