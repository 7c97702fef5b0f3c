#include "ampguard/checkpoint/internal/parts.h"

#include <ATen/ops/zeros.h>

#include "ampguard/core/internal/precision.h"
#include "ampguard/core/internal/snapshots.h"
#include "ampguard/distributed/internal/buffer_rule_table.h"
#include "ampguard/io/internal/frozen_hash.h"
#include "ampguard/io/internal/parameter_registry.h"
#include "ampguard/optim/schedules.h"

namespace ampguard::internal {
namespace {

bool is_fp32_or_narrow(at::ScalarType type) { return type == at::kFloat || is_narrow(type); }

Counts counts_of(GradScalerState& state) {
  return {{"clean_streak", &state.clean_streak},
          {"overflow_streak", &state.overflow_streak},
          {"floor_streak", &state.floor_streak}};
}

std::string kind_of_scheduler(torch::optim::LRScheduler* scheduler) {
  if (dynamic_cast<Schedule*>(scheduler) != nullptr) return "ampguard::Schedule";
  return dynamic_cast<Stateful*>(scheduler) != nullptr ? c10::demangle(typeid(*scheduler).name()) : "";
}

// Queues a restore that runs the user's code, which may still refuse. `object` then gets its earlier state back.
void attempt_on(Stateful& object, LoadContext& loading, LoadContext::Action run) {
  const auto prepare_undo = [&object] {
    return [&object, before = copy_of_state(object)] { object.load_state_dict(before); };
  };
  loading.attempts.push_back({.prepare_undo = prepare_undo, .run = std::move(run)});
}

// `saved_as` maps the identity_of() each tensor that the load will write to its key.
void check_left_out(const StateReader& in, const NamedTensors& left_out,
                    const std::unordered_map<const void*, std::string>& saved_as) {
  std::vector<std::string> in_other_precision;
  WholeWeights whole;
  for (const auto& item : left_out) {
    const at::Tensor hashes = in.tensor(item.key() + kFrozenHash);
    if (const auto tied = saved_as.find(identity_of(*item)); tied != saved_as.end()) {
      TORCH_CHECK_VALUE(match_frozen_hashes(fetched(in.deferred_tensor(tied->second)), hashes) == HashMatch::kExact,
                        "its '", tied->second, "' and '", item.key(), "' differ, but here they are one tensor");
      continue;
    }
    const HashMatch match = match_frozen_hashes(whole.of(*item), hashes);
    TORCH_CHECK_VALUE(match != HashMatch::kNone, "it leaves out the frozen weight '", in.name(), "/", item.key(),
                      "', and was saved on another base than this ", item->scalar_type(), item->sizes(),
                      ". Give the model the weights that the saved run began with, and then load it.");
    if (match == HashMatch::kOtherPrecision) in_other_precision.push_back(item.key());
  }
  if (in_other_precision.empty()) return;
  const std::string& first = in_other_precision.front();
  in.accept_difference(&LoadOptions::other_precision,
                       c10::str("its frozen '", first, "' was not ", left_out[first].scalar_type()),
                       c10::str(in_other_precision.size(), " weights that it leaves out stay as they are"));
}

}  // namespace

void WeightsState::save(const StateWriter& out) {
  const FrozenBase::Hashes left_out = unchanged_ ? unchanged_() : FrozenBase::Hashes();
  for (const auto& [name, hashes] : left_out) out.add(name + kFrozenHash, at::tensor(hashes, at::kLong));
  for (const auto& item : parameters_()) {
    if (left_out.contains(item.key())) continue;
    out.add(item.key(), shards().is_resharded(*item)
                            ? shards().deferred_full_tensor(shards().shard_of(*item), item->sizes())
                            : *item);
  }
  out.add(buffers_());
}

Part::Restore WeightsState::check(const StateReader& in) {
  using LiveAndSaved = std::vector<std::pair<at::Tensor, at::Tensor>>;
  LiveAndSaved parameters;
  LiveAndSaved buffers;
  LiveAndSaved conversions;
  NamedTensors left_out;
  std::vector<std::string> absent;
  std::vector<std::string> converted;
  std::unordered_map<const void*, std::string> first_names;
  for (const bool is_parameter : {true, false}) {
    for (const auto& item : is_parameter ? parameters_() : buffers_()) {
      if (!in.has(item.key()) && in.has(item.key() + kFrozenHash)) {
        left_out.insert(item.key(), *item);
        continue;
      }
      if (!in.has(item.key()) && in.allowed().other_groups) {
        absent.push_back(item.key());
        continue;
      }
      // Asking for the data throws for a wrapped module whose optimizer is not being loaded with it.
      if (item->has_storage() && !shards().is_resharded(*item)) item->storage().data();
      const at::ScalarType type = in.deferred_tensor(item.key()).scalar_type();
      const bool converts =
          type != item->scalar_type() && is_fp32_or_narrow(type) && is_fp32_or_narrow(item->scalar_type());
      if (converts)
        converted.push_back(
            c10::str("'", item.key(), "' is ", type, item->sizes(), ", not ", item->scalar_type(), item->sizes()));
      // A buffer, such as a cache, may have grown since the model was built.
      const at::Tensor saved =
          in.deferred_tensor(item.key(), is_parameter ? item->sizes() : in.deferred_tensor(item.key()).sizes(),
                             converts ? type : item->scalar_type());
      const at::Tensor fitted = fit_for(*item, saved);
      const auto [first, is_first] = first_names.try_emplace(identity_of(*item), item.key());
      TORCH_CHECK_VALUE(is_first || saved.layout() != at::kStrided ||
                            !differ(fetched(saved), fetched(in.deferred_tensor(first->second))),
                        "its '", first->second, "' and '", item.key(), "' differ, but here they are one tensor");
      TORCH_CHECK_VALUE(!converts || all_finite(fitted) || !all_finite(fetched(saved)), "its '", item.key(),
                        "' has values that do not fit ", item->scalar_type());
      if (converts && is_parameter) {
        conversions.emplace_back(*item, saved);
      } else {
        (is_parameter ? parameters : buffers).emplace_back(*item, fitted);
      }
    }
  }
  check_left_out(in, left_out, first_names);
  if (!absent.empty())
    in.report_change(
        c10::str(absent.size(), " tensors, such as '", absent.front(), "', were not saved; they stay as they are"));
  if (!converted.empty())
    in.accept_difference(&LoadOptions::other_precision, "its " + converted.front(),
                         c10::str(converted.size(), " tensors are converted"));

  in.context().last.emplace_back([this, conversions, &masters = in.context().masters] {
    for (const auto& [live, saved] : conversions) {
      const at::Tensor values = fetched(saved);
      const at::Tensor& master = masters[identity_of(live)];
      const at::Tensor precise =
          master.defined() && is_narrow(values.scalar_type()) ? reconciled(fetched(master), values) : widened(values);
      shards().load(live, is_narrow(live.scalar_type()) ? narrowed(precise, live.scalar_type()) : precise);
      refresh_masters(live, precise);
    }
  });
  return [this, parameters, buffers] {
    for (const auto& [live, values] : parameters) shards().load(live, values);
    for (const auto& [live, values] : buffers) {
      overwrite_buffer(live, values);
      refresh_masters(live, live);
    }
  };
}

void save_groups(OptimizerAdapter& adapter, const ListTensors& known, const StateWriter& out) {
  std::unordered_map<const void*, std::string> names;
  for (const auto& item : known()) names.emplace(identity_of(*item), item.key());
  const auto& groups = adapter.optimizer().param_groups();
  adapter.follow_groups();
  for (size_t group = 1; group < groups.size(); ++group) {
    std::vector<std::string> members;
    for (const at::Tensor& parameter : groups[group].params()) members.push_back(names[identity_of(parameter)]);
    out.in(std::to_string(group)).add_names("parameters", members);
    adapter.save_group(group, out.in(std::to_string(group)));
  }
}

Part::Restore check_groups(OptimizerAdapter& adapter, const ListTensors& known, const StateReader& in) {
  auto& groups = adapter.optimizer().param_groups();
  const size_t own = in.context().own_groups[&adapter.optimizer()] = groups.size();
  in.context().undo.emplace_back([&groups, own] {
    while (groups.size() > own) groups.pop_back();
  });
  in.skip_all();
  const NamedTensors by_name = known();
  while (in.has(std::to_string(groups.size()) + "/parameters")) {
    const std::string group = std::to_string(groups.size());
    in.accept_difference(&LoadOptions::other_groups,
                         "it has a parameter group " + group + ", which the optimizer lacks", "that is added");
    Tensors members;
    for (const std::string& name : in.in(group).names("parameters")) {
      TORCH_CHECK_VALUE(by_name.contains(name), "its group ", group, " has a parameter",
                        name.empty() ? "" : " '" + name + "'",
                        " that no model here has; add that group before the load");
      members.push_back(by_name[name]);
    }
    adapter.add_saved_group(members, in.in(group));
  }
  return [] {};
}

void save_gradients(OptimizerAdapter& adapter, const StateWriter& out) {
  Tensors waiting;
  for (const at::Tensor& parameter : parameters_of(adapter.optimizer())) {
    at::Tensor& gradient = waiting.emplace_back(parameter.grad());
    if (gradient.defined() && !GradientState::of(parameter)->is_unspent(gradient, adapter.id())) gradient.reset();
    // A gradient that has been zeroed in place is saved as a scalar, to take no room.
    if (gradient.defined() && !gradient.is_sparse() && !gradient.any().item<bool>()) gradient = gradient.new_zeros({});
  }
  out.own().add(waiting);
}

Part::Restore check_gradients(OptimizerAdapter& adapter, const StateReader& in) {
  const Tensors parameters = parameters_of(adapter.optimizer());
  const auto has_any = [](const StateReader& rank) { return !rank.is_empty(); };
  TORCH_CHECK_VALUE(in.has_same_ranks() || std::ranges::none_of(in.ranks(), has_any),
                    "it holds gradients that wait for a step, and those need as many ranks as saved it");
  Tensors saved(parameters.size());
  for (size_t index = 0; index < parameters.size(); ++index) {
    const std::string key = std::to_string(index);
    if (!in.own().has(key)) continue;
    const at::Tensor found = in.own().deferred_tensor(key);
    saved[index] =
        found.dim() == 0 ? found : in.own().deferred_tensor(key, parameters[index].sizes(), found.scalar_type());
  }
  return [parameters, saved] {
    for (size_t index = 0; index < parameters.size(); ++index) {
      const at::Tensor& parameter = parameters[index];
      parameter.mutable_grad().reset();
      if (!saved[index].defined()) continue;
      at::Tensor values = fetched(saved[index]).to(parameter.device());
      if (values.scalar_type() != parameter.scalar_type()) values = values.to(wide_type(parameter.scalar_type()));
      parameter.mutable_grad() =
          values.is_sparse() ? values : at::empty_like(parameter.detach(), values.scalar_type()).copy_(values);
    }
  };
}

std::function<void(WeightAverage&)> check_average(const StateReader& in, int64_t count, const Shards& shards,
                                                  at::Device device) {
  const NamedTensors saved = in.deferred_tensors();
  NamedTensors blanks;
  for (const auto& item : saved)
    blanks.insert(item.key(), at::zeros({}, at::device(device).dtype(item->scalar_type())));
  WeightAverage().load_state(blanks, count);  // This trial throws now what the restore would throw later.
  for (auto& item : blanks) *item = item->expand(shards.shard_sizes(saved[item.key()]));
  return [saved, blanks, count, &shards](WeightAverage& average) {
    average.load_state(NamedTensors(), 0);  // The old average goes first, so that two are never held at once.
    average.load_state(blanks, count);
    for (const auto& item : average.weights()) copy_values(*item, shards.make_shard(saved[item.key()]));
  };
}

void save_scaler(LossScale& scaler, const StateWriter& out) {
  GradScalerState state = scaler.state();
  int64_t enabled = scaler.options().enabled ? 1 : 0;
  out.add("scale", state.scale);
  out.add(counts_of(state));
  out.add(Counts{{"enabled", &enabled}});
}

Part::Restore check_scaler(LossScale& scaler, const StateReader& in) {
  GradScalerState state{.scale = in.number("scale")};
  in.read(counts_of(state));
  const bool is_enabled = scaler.options().enabled;
  int64_t was_enabled = (in.allowed().other_precision ? state.scale != 1 : is_enabled) ? 1 : 0;
  in.read_if_there({{"enabled", &was_enabled}});
  LossScale trial(scaler.device(), scaler.options());
  if ((was_enabled != 0) != is_enabled || error_of([&] { trial.load_state(state); })) {
    check_positive("the loaded scale", state.scale);
    in.accept_difference(&LoadOptions::other_precision,
                         c10::str("its loss scale of ", state.scale, " is not for a scaler with these options"),
                         c10::str("the scale starts again at ", trial.state().scale));
  }
  return [&scaler, loaded = trial.state()] { scaler.load_state(loaded); };
}

Part::Restore check_stateful(Stateful& object, const StateReader& in) {
  attempt_on(object, in.context(), [&object, state = in.tensors()] { object.load_state_dict(state); });
  return [] {};
}

void save_scheduler(torch::optim::LRScheduler* scheduler, const StateWriter& out) {
  int64_t steps = scheduler != nullptr ? step_count_of(*scheduler) : 0;
  out.add(Counts{{"steps", &steps}});
  if (const auto* stateful = dynamic_cast<Stateful*>(scheduler)) {
    out.add_text("kind", kind_of_scheduler(scheduler));
    out.in("state").add(stateful->state_dict());
  }
}

Part::Restore check_scheduler(torch::optim::LRScheduler* scheduler, const StateReader& in) {
  int64_t steps = 0;
  in.read({{"steps", &steps}});
  const NamedTensors state = in.in("state").tensors();
  const bool same_kind = (in.has("kind") ? in.text("kind") : "") == kind_of_scheduler(scheduler);
  if (!same_kind)
    in.accept_difference(&LoadOptions::other_rates, "it was saved with another kind of scheduler",
                         "only its count is kept");
  auto* schedule = dynamic_cast<Schedule*>(scheduler);
  auto* stateful = dynamic_cast<Stateful*>(scheduler);
  if (schedule != nullptr && in.allowed().other_rates) {
    in.report_change(c10::str("this program's schedule goes on from step ", steps));
    attempt_on(*schedule, in.context(),
               [schedule, steps, bases = same_kind ? in.numbers("state/bases") : std::vector<double>()] {
                 schedule->go_to(steps, bases);
               });
  } else if (stateful != nullptr && same_kind) {
    attempt_on(*stateful, in.context(), [stateful, state] { stateful->load_state_dict(state); });
  } else if (scheduler != nullptr && stateful == nullptr && in.allowed().other_rates &&
             step_count_of(*scheduler) == 0) {
    // LibTorch's schedulers multiply the rate that they find, so the program's rate has to go through their steps.
    in.context().last.emplace_back([scheduler, steps] {
      step_count_of(*scheduler) = 0;
      for (int64_t step = 0; step < steps; ++step) scheduler->step();
    });
  }
  return [scheduler, steps] {
    if (scheduler != nullptr) step_count_of(*scheduler) = steps;
  };
}

}  // namespace ampguard::internal
