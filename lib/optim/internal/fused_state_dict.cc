// This file turns a fused optimizer's weights and state into named tensors and back. docs/library/formats.md describes
// the keys, which later releases must still read.
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "ampguard/core/internal/graph_capture.h"
#include "ampguard/core/internal/state.h"
#include "ampguard/optim/internal/fused_optimizer.h"

namespace ampguard::internal {
namespace {

constexpr int64_t kFormatVersion = 1;

// Only kSteps and kAveraged are saved. A load sets kFirstMomentBegun if the file holds a first moment.
constexpr int64_t kSavedCounts = 2;

// Returns the count that is above 0 once the array holds values.
FusedOptimizer::Count count_that_fills(uint8_t array) {
  if (array == ParameterState::kAverage) return FusedOptimizer::kAveraged;
  return array == ParameterState::kFirstMoment ? FusedOptimizer::kFirstMomentBegun : FusedOptimizer::kSteps;
}

FusedOptimizer::Settings settings_from(const at::Tensor& numbers) {
  return {.clipping = Clipping::from_numbers(numbers), .ema_decay = Clipping::unless_unset(numbers[2].item<double>())};
}

std::string group_key(size_t group) { return key_of("group/", group); }

std::string parameter_key(const ParameterState& parameter, const char* part) {
  return c10::str("parameter/", parameter.name(), "/", part);
}

}  // namespace

NamedTensors FusedOptimizer::named_parameters() {
  NamedTensors named;
  for (const ParameterState& parameter : parameters()) named.insert(parameter.name(), parameter.parameter());
  return named;
}

NamedTensors FusedOptimizer::local_weights(const NamedTensors& wanted) {
  NamedTensors masters;
  for (const ParameterState& parameter : parameters()) {
    if (wanted.contains(parameter.name())) masters.insert(parameter.name(), parameter.precise_weight(shards()));
  }
  return masters;
}

void FusedOptimizer::check_has_ema() const {
  TORCH_CHECK(settings_.ema_decay, "ampguard: ema_weights() without enable_ema()");
}

NamedTensors FusedOptimizer::local_ema() {
  check_has_ema();
  NamedTensors weights = local_weights();
  for (int64_t index = 0; const ParameterState& parameter : parameters()) {
    const at::Tensor& average = parameter.array(ParameterState::kAverage);
    // A skipped step makes the array too, but only an applied one begins the average.
    const at::Tensor has_begun = progress_[index++][kAveraged].gt(0);
    at::Tensor& weight = weights[parameter.name()];
    if (average.defined()) weight = average.to(weight.device()).where(has_begun.to(weight.device()), weight);
  }
  return weights;
}

// The parameters are loaded one at a time, so that a sharded model is never whole.
void FusedOptimizer::load_local_weights(const torch::nn::Module& /*model*/, const NamedTensors& local) {
  shards().control_plane().exchange(SyncPoint::kOptimizerState);
  for (ParameterState& parameter : parameters()) {
    const at::Tensor* local_shard = local.find(parameter.name());
    if (local_shard != nullptr)
      parameter.load(shards().full_tensor(*local_shard, parameter.parameter().sizes()), shards());
  }
}

NamedTensors FusedOptimizer::gather(NamedTensors local) {
  shards().control_plane().exchange(SyncPoint::kOptimizerState);
  for (const ParameterState& parameter : parameters()) {
    local[parameter.name()] = shards().full_tensor(local[parameter.name()], parameter.parameter().sizes());
  }
  return local;
}

NamedNumbers FusedOptimizer::options_of(std::optional<size_t> group) {
  if (group) return settings_of(*group).numbers();
  NamedNumbers numbers = clipping().numbers();
  numbers.emplace_back("the EMA's decay", settings_.ema_decay.value_or(Clipping::kUnset));
  return numbers;
}

void FusedOptimizer::set_options_of(std::optional<size_t> group, const at::Tensor& values) {
  if (group) return set_group_settings(*group, settings_of(*group).with_numbers(values));
  change_settings(settings_from(values));
}

std::vector<double> FusedOptimizer::rules_of_groups() const {
  std::vector<double> rules(optimizer().param_groups().size());
  for (size_t group = 0; group < rules.size(); ++group) rules[group] = settings_of(group).rule().number;
  return rules;
}

NamedTensors FusedOptimizer::borrowed_state() {
  refuse_capture(progress_.device(), "saving an optimizer", "Save it between two replays.");
  follow_groups();
  // This exchange finds a rank that is in another call before any array is gathered.
  shards().control_plane().exchange(SyncPoint::kOptimizerState);
  NamedTensors state;
  const StateWriter out(state);
  out.add("version", at::tensor({kFormatVersion}, at::kLong));
  out.add_numbers("settings", values_of(options_of(std::nullopt)));
  for (size_t group = 0; group < optimizer().param_groups().size(); ++group)
    out.add_numbers(group_key(group), values_of(options_of(group)));
  save_base_rates(out);
  const std::vector<double> rules = rules_of_groups();
  const bool has_several_rules = std::ranges::adjacent_find(rules, std::not_equal_to()) != rules.end();
  const at::Tensor progress = progress_.cpu();
  for (int64_t index = 0; const ParameterState& parameter : parameters_) {
    const auto add_array = [&](const std::string& key, const at::Tensor& local) {
      state.insert(key, shards().deferred_full_tensor(local, parameter.parameter().sizes()));
    };
    if (has_several_rules) out.add(parameter_key(parameter, "rule"), rules[group_of_[index]]);
    const at::Tensor counts = progress[index++];
    state.insert(parameter_key(parameter, "counts"), counts.narrow(0, 0, kSavedCounts).clone());
    for (uint8_t which = 0; which < ParameterState::kArrayCount; ++which) {
      const at::Tensor& array = parameter.array(static_cast<ParameterState::Array>(which));
      if (!array.defined()) continue;
      const std::string key = parameter_key(parameter, ParameterState::kArrayNames[which]);
      // A skipped step allocates arrays too. Those that hold nothing yet are left out, so that the skip leaves no
      // trace.
      if (which == ParameterState::kMaster) {
        const ParameterState::Master master = parameter.borrowed_master(shards());
        if (shards().control_plane().on_any_rank(SyncPoint::kOptimizerState, master.more_bits))
          add_array(key, master.values);
      } else if (counts[count_that_fills(which)].item<int64_t>() > 0) {
        add_array(key, array);
      }
    }
  }
  return state;
}

Part::Restore FusedOptimizer::check_state(const StateReader& in) {
  refuse_capture(progress_.device(), "loading an optimizer", "Load it before the capture.");
  refuse_while_in_graphs("a load");
  follow_groups();
  TORCH_CHECK_VALUE(!in.has("stock/layout"), "ampguard: the saved state is that of another kind of optimizer");
  const auto version = in.tensor("version", {1}, at::kLong).item<int64_t>();
  TORCH_CHECK_VALUE(version == kFormatVersion, "ampguard: the optimizer's saved state has format version ", version,
                    ", and this release reads version ", kFormatVersion);

  Settings settings = settings_from(in.tensor("settings", {3}, at::kDouble));
  settings.check();
  const size_t kept_groups = groups_that_keep_their_options(in);
  if (in.allowed().other_rates)
    settings = {.clipping = settings_.clipping,
                .ema_decay = settings_.ema_decay ? settings_.ema_decay : settings.ema_decay};

  std::vector<GroupSettings> groups;
  while (groups.size() < optimizer().param_groups().size() && in.has(group_key(groups.size()))) {
    const GroupSettings current = settings_of(groups.size());
    // The rules differ in how many numbers they have, so the rule is compared before the size.
    if (const std::vector<double> numbers = in.numbers(group_key(groups.size())); !numbers.empty())
      current.check_is_same_rule(numbers.front());
    const GroupSettings saved =
        current.with_numbers(in.tensor(group_key(groups.size()), {std::ssize(current.numbers())}, at::kDouble));
    groups.push_back(groups.size() < kept_groups ? current : saved);
  }
  accept_newer_groups(in, groups.size());

  std::vector<ParameterState> parameters = parameters_;
  // The copies share their arrays with the parameters in use, so only the restore may write those arrays.
  std::vector<std::array<at::Tensor, ParameterState::kArrayCount>> arrays;
  const at::Tensor progress = at::zeros(progress_.sizes(), at::kLong);
  const std::vector<double> rules = rules_of_groups();
  for (int64_t index = 0; ParameterState& parameter : parameters) {
    const std::string rule_key = parameter_key(parameter, "rule");
    TORCH_CHECK_VALUE(!in.has(rule_key) || in.number(rule_key) == rules[group_of_[index]], "ampguard: parameter '",
                      parameter.name(), "' is stepped by ", settings_of(group_of_[index]).rule().name,
                      " here, but its saved state is that of another kind of optimizer");
    const bool was_saved = group_of_[index] < std::ssize(groups);
    const at::Tensor counts = progress[index++];
    if (was_saved)
      counts.narrow(0, 0, kSavedCounts).copy_(in.tensor(parameter_key(parameter, "counts"), {kSavedCounts}, at::kLong));
    counts[kFirstMomentBegun].fill_(
        in.has(parameter_key(parameter, ParameterState::kArrayNames[ParameterState::kFirstMoment])));
    auto& saved = arrays.emplace_back();
    for (uint8_t which = 0; which < ParameterState::kArrayCount; ++which) {
      const std::string key = parameter_key(parameter, ParameterState::kArrayNames[which]);
      if (!in.has(key)) continue;
      const bool is_moment = which != ParameterState::kMaster && which != ParameterState::kAverage;
      const bool is_compact = is_moment && in.deferred_tensor(key).scalar_type() == at::kBFloat16;
      saved[which] = in.deferred_tensor(key, parameter.parameter().sizes(), is_compact ? at::kBFloat16 : at::kFloat);
      parameter.allocate(static_cast<ParameterState::Array>(which));
    }
    in.context().masters[identity_of(parameter.parameter())] = saved[ParameterState::kMaster];
  }
  TORCH_CHECK_VALUE(progress.ge(0).all().item<bool>(), "ampguard: the optimizer's saved state has a negative count");

  return [=, this, bases = check_base_rates(in, kept_groups)] {
    progress_ = progress.to(progress_.device());
    averaged_while_frozen_.clear();
    settings_ = settings;
    parameters_ = parameters;
    for (size_t index = 0; index < arrays.size(); ++index) {
      for (uint8_t which = 0; const at::Tensor& whole : arrays[index]) {
        parameters_[index].restore(static_cast<ParameterState::Array>(which++), whole, shards());
      }
    }
    add_state_entries();
    for (size_t group = kept_groups; group < groups.size(); ++group)
      optimizer().param_groups()[group].set_options(groups[group].to_stock());
    bases();
  };
}

void FusedOptimizer::save_group(size_t group, const StateWriter& out) {
  std::vector<std::string> listed;
  for (const at::Tensor& parameter : optimizer().param_groups()[group].params())
    listed.push_back(parameters_[index_.by_identity.at(identity_of(parameter))].name());
  out.add_names("names", listed);
  if (is_compact(group) != GroupSettings::of(optimizer(), optimizer().defaults()).plan().compact)
    out.add("compact", is_compact(group) ? 1.0 : 0.0);
}

void FusedOptimizer::add_saved_group(const Tensors& parameters, const StateReader& in) {
  const std::vector<std::string> names = in.names("names");
  TORCH_CHECK_VALUE(names.size() == parameters.size(), "it has a group whose names and parameters disagree");
  NamedTensors named;
  for (size_t index = 0; index < names.size(); ++index) {
    if (!named.contains(names[index])) named.insert(names[index], parameters[index]);
  }
  GroupOptions own;
  if (in.has("compact")) own.compact = in.number("compact") != 0;
  add_group(named, GroupSettings::of(optimizer(), optimizer().defaults()).overridden(own), "");
}

}  // namespace ampguard::internal
