#include "ampguard/optim/internal/fused_optimizer.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/device_access.h"
#include "ampguard/core/internal/graph_capture.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/io/internal/parameter_registry.h"

namespace ampguard::internal {
namespace {

MuonDirection give_direction(kernels::TensorSlot& slot, const ParameterState& state, const Orthogonalization& how) {
  check_is_muon_matrix(state.parameter(), state.name());
  const at::Tensor& weight = state.weight();
  const at::Tensor local = at::empty_strided(weight.sizes(), weight.strides(), weight.options().dtype(at::kBFloat16));
  slot.direction = static_cast<uint16_t*>(local.mutable_data_ptr());
  slot.direction_scale = static_cast<float>(how.lr_factor(state.parameter().sizes()));
  return {.local = local, .sizes = state.parameter().sizes(), .how = how};
}

}  // namespace

void FusedOptimizer::Settings::check() const {
  clipping.checked();
  if (ema_decay) check_fraction("the EMA's decay", *ema_decay);
}

FusedOptimizer::FusedOptimizer(torch::optim::Optimizer& owner)
    : OptimizerAdapter(owner), progress_(at::zeros({0, kCountsEach}, at::kLong)) {}

void FusedOptimizer::ParameterIndex::check_is_new(const ParameterState& parameter,
                                                  const std::vector<ParameterState>& listed) const {
  const std::string& name = parameter.name();
  const auto same = by_identity.find(identity_of(parameter.parameter()));
  TORCH_CHECK_VALUE(same == by_identity.end(), "ampguard: parameter '", name, "' is already in a group, as '",
                    listed[same->second].name(), "'; take it out of one of the two");
  TORCH_CHECK_VALUE(!by_name.contains(name), "ampguard: two parameters are named '", name,
                    "'; give add_group() a prefix, or give combine() the names of one model");
  by_memory.check_apart(parameter.weight(), name);
}

void FusedOptimizer::ParameterIndex::insert(const ParameterState& parameter, size_t index) {
  by_identity[identity_of(parameter.parameter())] = index;
  by_name[parameter.name()] = index;
  by_memory.insert(parameter.weight(), parameter.name());
}

void FusedOptimizer::register_hooks_for(size_t index) {
  // The hooks find the parameter by its index, which stays valid when the vector grows.
  const auto set = [this, index](const at::Tensor& values) { parameters_[index].set_master(values, shards()); };
  const auto before_a_cast = [this, index] {
    refuse_while_in_graphs("a cast of the weights");
    const ParameterState& parameter = parameters_[index];
    const bool has_master = parameter.array(ParameterState::kMaster).defined() && !shards().are_split();
    return has_master ? parameter.precise_weight(shards()) : at::Tensor();
  };
  master_hooks_.push_back(
      register_master_hooks(parameters_[index].parameter(), {.set = set, .before_a_cast = before_a_cast}));
}

// Only the new parameters are looked at, so that adding a group for each of many tensors takes linear time.
void FusedOptimizer::add_group(const NamedTensors& parameters, const GroupSettings& options,
                               const std::string& prefix) {
  std::vector<ParameterState> added;
  ParameterIndex added_index;
  Tensors members;
  const GroupPlan plan = options.plan();
  for (const auto& item : parameters) {
    TORCH_CHECK_VALUE(item.value().defined(), "ampguard: parameter '", item.key(), "' is undefined");
    if (!can_have_gradient(*item)) continue;  // A model may list quantised codes, for example.
    // A tied parameter is listed under each of its names, and counts once, under the first.
    if (added_index.by_identity.contains(identity_of(*item))) continue;
    ParameterState parameter(prefix + item.key(), members.emplace_back(*item));
    if (plan.orthogonalization) check_is_muon_matrix(*item, parameter.name());
    parameter.set_compact(plan.compact);
    parameter.shard(shards());
    added_index.check_is_new(parameter, added);
    added_index.insert(parameter, added.size());
    added.push_back(std::move(parameter));
  }
  const auto check_all_are_new = [&] {
    for (const ParameterState& parameter : added) index_.check_is_new(parameter, parameters_);
  };
  // The program may have taken a parameter out of its group since follow_groups() last ran.
  if (optimizer().param_groups().size() != group_count_ || error_of(check_all_are_new)) {
    follow_groups();
    check_all_are_new();
  }

  refuse_while_in_graphs("a change of the parameter groups");
  optimizer().param_groups().emplace_back(std::move(members), options.to_stock());
  for (ParameterState& parameter : added) {
    index_.insert(parameter, parameters_.size());
    parameters_.push_back(std::move(parameter));
    register_hooks_for(parameters_.size() - 1);
  }
  start_options().record_built(optimizer().param_groups().size() - 1, options.numbers());
  ++group_count_;
  has_new_groups_ = true;
}

bool FusedOptimizer::matches_groups() const {
  size_t next = 0;
  const auto next_is = [&](const void* identity) {
    ++next;
    return next <= group_layout_.size() && group_layout_[next - 1] == identity;
  };
  for (const auto& group : optimizer().param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (!next_is(identity_of(parameter))) return false;
    }
    if (!next_is(nullptr)) return false;
  }
  return next == group_layout_.size();
}

void FusedOptimizer::add_state_entries() {
  for (; state_entry_count_ < parameters_.size(); ++state_entry_count_) {
    optimizer().state()[key_in_state(parameters_[state_entry_count_].parameter())] =
        settings_of(group_of_[state_entry_count_]).rule().stock.make_state();
  }
}

void FusedOptimizer::reset_erased_state() {
  if (optimizer().state().size() == state_entry_count_) return;
  for (size_t index = 0; index < state_entry_count_; ++index) {
    if (optimizer().state().count(key_in_state(parameters_[index].parameter())) > 0) continue;
    refuse_while_in_graphs("a reset of the optimizer's state");
    for (const auto moment :
         {ParameterState::kFirstMoment, ParameterState::kSecondMoment, ParameterState::kMaxSecondMoment}) {
      parameters_[index].set_array(moment, {});
    }
    for (const Count count : {kSteps, kFirstMomentBegun}) progress_[static_cast<int64_t>(index)][count].zero_();
  }
  // The entries are made again by follow_groups(), which knows each parameter's group.
  has_new_groups_ = true;
}

void FusedOptimizer::follow_groups() {
  reset_erased_state();
  if (!has_new_groups_ && matches_groups()) return;

  std::vector<ParameterState> parameters;
  ParameterIndex new_index;
  std::vector<int64_t> group_of;
  std::vector<const void*> listed;
  std::vector<std::string> names;
  std::vector<int64_t> progress_rows;
  const int64_t fresh_row = progress_.size(0);
  for (size_t group = 0; group < optimizer().param_groups().size(); ++group) {
    const Tensors& members = optimizer().param_groups()[group].params();
    for (size_t position = 0; position < members.size(); ++position) {
      const void* identity = listed.emplace_back(identity_of(members[position]));
      // A tied parameter counts once in its group. In a second group it goes on to check_is_new(), which refuses it.
      const auto earlier = new_index.by_identity.find(identity);
      const bool is_repeated = earlier != new_index.by_identity.end();
      if (is_repeated && std::cmp_equal(group_of[earlier->second], group)) continue;
      const auto old = index_.by_identity.find(identity);
      const bool is_new = is_repeated || old == index_.by_identity.end();
      ParameterState parameter =
          is_new ? ParameterState(positional_name(group, position), members[position]) : parameters_[old->second];
      if (is_new && !is_repeated) parameter.shard(shards());
      new_index.check_is_new(parameter, parameters);
      new_index.insert(parameter, parameters.size());
      names.push_back(parameter.name());
      parameters.push_back(std::move(parameter));
      progress_rows.push_back(is_new ? fresh_row : std::min(static_cast<int64_t>(old->second), fresh_row));
      group_of.push_back(static_cast<int64_t>(group));
    }
    listed.push_back(nullptr);
  }

  // The rows are picked on the device, where the counts are, so that the next step has no copy to wait for.
  const at::Device device = parameters.empty() ? progress_.device() : parameters.front().weight().device();
  refuse_capture(device, kFirstStep, kWarmUp);
  refuse_while_in_graphs("a change of the parameter groups");
  const at::Tensor rows = at::empty({std::ssize(progress_rows)}, at::device(device).dtype(at::kLong));
  upload(rows, progress_rows.data(), rows.nbytes());
  progress_ = at::cat({progress_.to(device), rows.new_zeros({1, kCountsEach})}).index_select(0, rows);
  parameters_ = std::move(parameters);
  index_ = std::move(new_index);
  master_hooks_.clear();
  for (size_t index = 0; index < parameters_.size(); ++index) register_hooks_for(index);
  group_of_ = std::move(group_of);
  group_layout_ = std::move(listed);
  group_count_ = optimizer().param_groups().size();
  has_new_groups_ = false;
  transaction_.names = std::make_shared<const std::vector<std::string>>(std::move(names));
  if (std::exchange(state_entry_count_, 0) == 0) return;
  optimizer().state().clear();
  add_state_entries();
}

std::vector<ParameterState>& FusedOptimizer::parameters() {
  follow_groups();
  return parameters_;
}

SharedNames FusedOptimizer::names() {
  follow_groups();
  return transaction_.names;
}

void FusedOptimizer::fill_step_lists() {
  follow_groups();
  for (size_t index = 0; index < parameters_.size(); ++index) {
    ParameterState::prefetch_ahead(std::span(parameters_).subspan(index));
    step_lists().parameters.push_back(parameters_[index].parameter());
    step_lists().states.push_back(parameters_[index].gradient_state().get());
  }
}

void FusedOptimizer::shard(Sharding sharding) {
  refuse_while_in_graphs("sharding");
  // The parameters are sharded before follow_groups() runs, because those of wrapped modules have given up their
  // memory.
  for (ParameterState& parameter : parameters_) parameter.shard(*sharding.shards);
  OptimizerAdapter::shard(std::move(sharding));
  has_new_groups_ = true;  // The index still points to the memory of the whole parameters.
  follow_groups();
}

at::Tensor FusedOptimizer::exchange_decisions(const at::Tensor& local) const {
  at::Tensor all = shards().are_split() ? local.new_empty({local.numel() * ranks_->size()}) : at::Tensor();
  // A rank that has failed on its way here says so now, while nothing has been written.
  ranks_->control_plane().exchange(SyncPoint::kStep);
  if (!shards().are_split()) {
    // All ranks have the same gradients, but processors of different kinds would add up their norm in different orders.
    ranks_->collectives().broadcast(local, 0).wait_on_stream();
    return local;
  }
  ranks_->collectives().all_gather(all, local).wait_on_stream();
  return all;
}

void FusedOptimizer::check_fits_compact_state() {
  follow_groups();
  std::vector<bool> compact(optimizer().param_groups().size());
  for (size_t group = 0; group < compact.size(); ++group) compact[group] = is_compact(group);
  if (std::ranges::count(compact, true) == 0 || parameters_.empty()) return;
  bool has_bf16 = false;
  for (size_t index = 0; index < parameters_.size(); ++index) {
    const at::Tensor& parameter = parameters_[index].parameter();
    TORCH_CHECK_VALUE(
        !compact[group_of_[index]] || parameter.scalar_type() != at::kHalf || !parameter.requires_grad(),
        "ampguard: parameter '", parameters_[index].name(),
        "' is Half, but compact state is for BFloat16 weights. Cast it, or do not set compact for its group.");
    has_bf16 = has_bf16 || parameter.scalar_type() == at::kBFloat16;
  }
  TORCH_CHECK_VALUE(has_bf16,
                    "ampguard: compact state is for BFloat16 weights, and this optimizer has none. Call "
                    "cast_weights(model, torch::kBFloat16), or do not set compact.");
}

SharedDecision FusedOptimizer::step(const ScaleInputs& inputs) {
  TORCH_CHECK(!shards().are_split() || ranks_ != nullptr,
              "ampguard: a sharded optimizer is stepped only by a Trainer on its ranks");
  const at::NoGradGuard no_grad;
  follow_groups();
  start_options().record_first_step();
  std::vector<GroupPlan> groups;
  transaction_.groups.clear();
  for (size_t group = 0; group < optimizer().param_groups().size(); ++group) {
    transaction_.groups.push_back(groups.emplace_back(settings_of(group).plan()).arithmetic);
  }
  if (std::ranges::any_of(groups, &GroupPlan::compact)) check_fits_compact_state();

  std::vector<MuonDirection> directions;
  ParameterState::FillContext context{.stream = current_stream(inputs.device),
                                      .averaging = settings_.ema_decay.has_value()};
  const bool is_captured = capture_on(inputs.device) != 0;
  transaction_.tensors.resize(parameters_.size());
  for (size_t index = 0; index < parameters_.size(); ++index) {
    ParameterState::prefetch_ahead(std::span(parameters_).subspan(index));
    kernels::TensorSlot& slot = transaction_.tensors[index];
    slot = {.group = static_cast<int32_t>(group_of_[index])};
    parameters_[index].fill(slot, groups[slot.group], context);
    if (const auto& how = groups[slot.group].orthogonalization; how && slot.gradient != nullptr)
      directions.push_back(give_direction(slot, parameters_[index], *how));
    // A frozen weight is its own average, so if it is trained later, the average goes on from there.
    if (context.averaging && slot.average == nullptr &&
        averaged_while_frozen_.insert(identity_of(parameters_[index].parameter())).second)
      progress_[static_cast<int64_t>(index)][kAveraged].clamp_min_(1);
  }
  if (is_captured) plans_in_graphs_ = groups;
  for (size_t group = 0; group < groups.size() && (is_captured || transaction_.is_in_graphs()); ++group) {
    watch_rate_of(group);
    // The options may have been written in a way that nothing could notice.
    if (!is_captured) send_options_to_graphs(group);
  }

  progress_ = progress_.to(inputs.device);
  UpdateInputs update{.progress = progress_,
                      .max_norm = settings_.clipping.max_norm.value_or(0),
                      .max_value = settings_.clipping.max_value.value_or(0),
                      .one_minus_ema_decay = 1 - settings_.ema_decay.value_or(0)};
  if (ranks_ != nullptr)
    update.exchange_decisions = [this](const at::Tensor& local) { return exchange_decisions(local); };
  if (!directions.empty()) update.orthogonalize = [&] { orthogonalize(directions, shards(), ranks_); };
  add_state_entries();
  return transaction_.run(inputs, update);
}

void FusedOptimizer::watch_rate_of(size_t group) {
  torch::optim::OptimizerParamGroup& members = optimizer().param_groups()[group];
  if (dynamic_cast<ExtraGroupOptions*>(&members.options()) == nullptr)
    members.set_options(settings_of(group).to_stock());
  // Options can be cloned, and so outlive the optimizer.
  dynamic_cast<ExtraGroupOptions&>(members.options()).on_new_rate = [alive = std::weak_ptr(self_), group] {
    if (const auto self = alive.lock()) (*self)->send_options_to_graphs(group);
  };
}

void FusedOptimizer::refuse_other_moments(size_t group, const GroupPlan& plan) const {
  if (group >= plans_in_graphs_.size()) return;
  if (!plan.has_same_arrays(plans_in_graphs_[group]))
    refuse_while_in_graphs("a change of the moments that a group needs");
  if (plan.orthogonalization != plans_in_graphs_[group].orthogonalization)
    refuse_while_in_graphs("a change of Muon's orthogonalization");
}

void FusedOptimizer::send_options_to_graphs(size_t group) {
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
  optimizer().param_groups()[group].set_options(settings.to_stock());
  if (!transaction_.is_in_graphs()) return;
  watch_rate_of(group);
  send_options_to_graphs(group);
}

void FusedOptimizer::change_settings(const Settings& settings) {
  settings.check();
  if (settings != settings_) refuse_while_in_graphs("a change of the clipping or the EMA");
  settings_ = settings;
}

}  // namespace ampguard::internal
