#include "ampguard/optim/internal/fused_optimizer.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include "ampguard/base/internal/checks.h"
#include "ampguard/base/internal/device.h"
#include "ampguard/base/internal/precision.h"
#include "ampguard/step/internal/unscaled_pass.h"
#include "ampguard/weights/internal/directory.h"

namespace ampguard::internal {

void FusedOptimizer::Settings::check() const {
  clipping.checked();
  if (ema_decay) check_fraction("the EMA's decay", *ema_decay);
}

FusedOptimizer::FusedOptimizer(torch::optim::Optimizer& owner, const Settings& settings)
    : Stepper(owner), settings_(settings), progress_(at::zeros({0, kCountsEach}, at::kLong)) {
  settings.check();
}

void FusedOptimizer::add_group(const NamedTensors& parameters, const GroupSettings& options,
                               const std::string& prefix) {
  std::unordered_map<const void*, std::string> taken;
  for (const ParameterState& known : this->parameters()) taken[identity_of(known.parameter())] = known.name();

  Tensors members;
  given_names_.clear();
  for (const auto& item : parameters) {
    TORCH_CHECK_VALUE(item.value().defined(), "ampguard: parameter '", item.key(), "' is undefined");
    if (!can_have_gradient(*item)) continue;  // quantised codes, say
    const void* identity = identity_of(item.value());
    TORCH_CHECK_VALUE(!taken.contains(identity), "ampguard: parameter '", item.key(), "' is already in a group, as '",
                      taken[identity], "'");
    // A tied parameter is listed under each of its names, and counts once, under the first.
    if (given_names_.try_emplace(identity, prefix + item.key()).second) members.push_back(item.value());
  }
  optimizer().param_groups().emplace_back(std::move(members), options.held());
  try {
    follow_groups();
  } catch (...) {
    optimizer().param_groups().pop_back();
    throw;
  }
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
  if (matches_groups()) return;
  std::unordered_map<const void*, int64_t> old_index;
  for (int64_t index = 0; const ParameterState& known : parameters_) {
    old_index[identity_of(known.parameter())] = index++;
  }

  std::vector<ParameterState> parameters;
  std::vector<int64_t> group_of;
  std::vector<const void*> listed;
  std::vector<std::string> names;
  std::vector<int64_t> progress_rows;
  std::unordered_set<const void*> seen;
  std::unordered_set<std::string> seen_names;
  std::unordered_map<const void*, std::string> owner_of_memory;
  for (size_t group = 0; group < optimizer().param_groups().size(); ++group) {
    for (size_t position = 0; const at::Tensor& weight : optimizer().param_groups()[group].params()) {
      const void* identity = listed.emplace_back(identity_of(weight));
      const std::string fallback = positional_name(group, position++);
      if (!seen.insert(identity).second) continue;
      const auto old = old_index.find(identity);
      if (old != old_index.end()) {
        parameters.push_back(parameters_[old->second]);
      } else {
        parameters.emplace_back(given_names_.contains(identity) ? given_names_[identity] : fallback, weight);
        parameters.back().shard(shards());
      }
      const std::string& name = names.emplace_back(parameters.back().name());
      TORCH_CHECK_VALUE(seen_names.insert(name).second, "ampguard: two parameters are named '", name,
                        "'; give add_group() a prefix");
      const auto [first, alone] = owner_of_memory.try_emplace(parameters.back().weight().const_data_ptr(), name);
      TORCH_CHECK_VALUE(alone || weight.numel() == 0, "ampguard: parameters '", first->second, "' and '", name,
                        "' are two tensors over the same memory; tie them by using one tensor for both");
      progress_rows.push_back(old != old_index.end() ? old->second : progress_.size(0));
      group_of.push_back(static_cast<int64_t>(group));
    }
    listed.push_back(nullptr);
  }

  const at::Tensor with_fresh_row = at::cat({progress_.cpu(), at::zeros({1, kCountsEach}, at::kLong)});
  progress_ = with_fresh_row.index_select(0, at::tensor(progress_rows, at::kLong));
  // Placed now, because a copy to the device in the first step would wait for it.
  if (!parameters.empty()) progress_ = progress_.to(parameters.front().weight().device());
  parameters_ = std::move(parameters);
  master_entries_.clear();
  // NOLINTNEXTLINE(modernize-loop-convert): the callback keeps the index, which outlasts a move of the vector
  for (size_t index = 0; index < parameters_.size(); ++index) {
    master_entries_.push_back(keep_master_of(parameters_[index].parameter(), [this, index](const at::Tensor& values) {
      parameters_[index].set_master(values, shards());
    }));
  }
  group_of_ = std::move(group_of);
  listed_ = std::move(listed);
  transaction_.names = std::make_shared<const std::vector<std::string>>(std::move(names));
  given_names_.clear();
  if (std::exchange(marked_, 0) == 0) return;
  optimizer().state().clear();
  mark_state();
}

std::vector<ParameterState>& FusedOptimizer::parameters() {
  follow_groups();
  return parameters_;
}

Names FusedOptimizer::names() {
  follow_groups();
  return transaction_.names;
}

void FusedOptimizer::enable_ema(double decay) {
  check_fraction("the EMA's decay", decay);
  settings_.ema_decay = decay;
}

void FusedOptimizer::shard(Sharding sharding) {
  for (ParameterState& parameter : parameters()) parameter.shard(*sharding.shards);
  Stepper::shard(std::move(sharding));
}

at::Tensor FusedOptimizer::share_verdict(const at::Tensor& mine) const {
  if (!shards().are_split()) {
    // All have the same gradients, but processors of different kinds would add up their norm in different orders.
    deciders_->broadcast(mine, 0).wait();
    return mine;
  }
  at::Tensor all = mine.new_empty({mine.numel() * deciders_->size()});
  deciders_->all_gather(all, mine).wait();
  return all;
}

SharedVerdict FusedOptimizer::step(const Scaling& scaling) {
  TORCH_CHECK(!shards().are_split() || deciders_ != nullptr,
              "ampguard: a sharded optimizer is stepped only by a Trainer on its ranks");
  const at::NoGradGuard no_grad;
  follow_groups();
  std::vector<GroupPlan> groups;
  transaction_.groups.clear();
  for (size_t group = 0; group < optimizer().param_groups().size(); ++group) {
    transaction_.groups.push_back(groups.emplace_back(settings_of(group).plan()).arithmetic);
  }

  const c10::Stream stream = current_stream(scaling.device);
  Tensors temporaries;
  transaction_.tensors.resize(parameters_.size());
  for (size_t index = 0; index < parameters_.size(); ++index) {
    kernels::TensorSlot& slot = transaction_.tensors[index];
    slot = {.group = group_of_[index]};
    parameters_[index].fill(slot, groups[slot.group], settings_.ema_decay.has_value(), stream, temporaries);
  }

  progress_ = progress_.to(scaling.device);
  Update update{.progress = progress_,
                .max_norm = settings_.clipping.max_norm.value_or(0),
                .max_value = settings_.clipping.max_value.value_or(0),
                .average_take = 1 - settings_.ema_decay.value_or(0)};
  if (deciders_ != nullptr) update.share = [this](const at::Tensor& mine) { return share_verdict(mine); };
  mark_state();
  last_verdict_ = transaction_.run(scaling, update);
  return last_verdict_;
}

SharedVerdict FusedOptimizer::step_without_scaler() {
  if (std::exchange(fp16_pass_had_no_scaler(), false) && !std::exchange(has_asked_for_a_scaler_, true)) {
    TORCH_WARN(
        "ampguard: a step with no GradScaler follows a pass under fp16 autocast, in which gradients below 3e-8 "
        "become zero. Use a GradScaler, a Trainer or bf16.");
  }
  const at::Device device = parameters().empty() ? at::kCPU : resolve_device(parameters_.front().weight().device());
  if (!no_scaler_.scale || no_scaler_.device != device) {
    no_scaler_ = {.device = device, .scale = std::make_shared<const VerdictCell>(device, kernels::Verdict{})};
  }
  no_scaler_.scale = step(no_scaler_);
  return no_scaler_.scale;
}

}  // namespace ampguard::internal
