// This file saves and loads a torch::optim optimizer. The state of LibTorch's own classes is written as named tensors,
// because their save() holds all of it in memory several times over and takes time that grows with the square of the
// number of parameters. Any other class, even a derived one, may keep more, and goes through its own save().
#include <ATen/ops/full.h>
#include <torch/optim.h>

#include <set>
#include <span>
#include <sstream>

#include "ampguard/core/internal/deferred.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/core/stateful.h"
#include "ampguard/io/checkpoint_file.h"
#include "ampguard/optim/internal/stock_adapter.h"

namespace ampguard::internal {
namespace {

// LibTorch prints sizes with the separators of the program's global locale.
std::string without_grouping(std::string layout) {
  std::erase_if(layout, [](char letter) { return letter == ',' || letter == '.' || letter == '\''; });
  return layout;
}

// Returns the class and then each group's sizes, with no order inside a group.
std::vector<std::multiset<std::string>> without_order(const std::string& layout) {
  std::vector<std::multiset<std::string>> groups;
  std::istringstream all(layout);
  for (std::string group; std::getline(all, group, '|');) {
    std::erase(group, ' ');
    std::istringstream members(group);
    groups.emplace_back();
    for (std::string sizes; std::getline(members, sizes, ']');) groups.back().insert(sizes);
  }
  return groups;
}

std::string archive_of(const std::function<void(torch::serialize::OutputArchive&)>& write) {
  torch::serialize::OutputArchive archive;
  write(archive);
  std::ostringstream stream;
  archive.save_to(stream);
  return stream.str();
}

std::shared_ptr<torch::serialize::InputArchive> archive_in(const std::string& bytes, at::Device device) {
  auto archive = std::make_shared<torch::serialize::InputArchive>();
  std::istringstream stream(bytes);
  archive->load_from(stream, device);
  return archive;
}

using ParamState = torch::optim::OptimizerParamState;

// The result is null for a class that is not LibTorch's own.
std::unique_ptr<ParamState> empty_state_of(const torch::optim::Optimizer& optimizer) {
  namespace optim = torch::optim;
  const std::type_info& type = typeid(optimizer);
  if (type == typeid(optim::SGD)) return std::make_unique<optim::SGDParamState>();
  if (type == typeid(optim::Adam)) return std::make_unique<optim::AdamParamState>();
  if (type == typeid(optim::AdamW)) return std::make_unique<optim::AdamWParamState>();
  if (type == typeid(optim::Adagrad)) return std::make_unique<optim::AdagradParamState>();
  if (type == typeid(optim::RMSprop)) return std::make_unique<optim::RMSpropParamState>();
  return nullptr;
}

// The result is null for SGD, which counts no steps.
int64_t* steps_in(ParamState* state) {
  namespace optim = torch::optim;
  if (auto* its = dynamic_cast<optim::AdamParamState*>(state)) return &its->step();
  if (auto* its = dynamic_cast<optim::AdamWParamState*>(state)) return &its->step();
  if (auto* its = dynamic_cast<optim::AdagradParamState*>(state)) return &its->step();
  auto* its = dynamic_cast<optim::RMSpropParamState*>(state);
  return its != nullptr ? &its->step() : nullptr;
}

struct SavedState {
  at::Tensor parameter;
  int64_t steps = 0;
  Tensors arrays = {};
};

void restore_state(torch::optim::Optimizer& optimizer, const SavedState& saved) {
  std::unique_ptr<ParamState>& state = optimizer.state()[key_in_state(saved.parameter)];
  if (!state) state = empty_state_of(optimizer);
  if (int64_t* steps = steps_in(state.get())) *steps = saved.steps;
  for (size_t index = 0; at::Tensor* array : arrays_in(state.get())) {
    const at::Tensor& values = saved.arrays.at(index++);
    if (!values.defined() || values.is_sparse()) {
      *array = values.defined() ? values.to(saved.parameter.device()) : values;
      continue;
    }
    const bool fits = array->defined() && !array->is_sparse() && array->is_non_overlapping_and_dense() &&
                      array->device() == saved.parameter.device() && array->dtype() == values.dtype() &&
                      array->sizes() == values.sizes();
    if (!fits) *array = at::empty_like(saved.parameter.detach(), values.scalar_type());
    copy_values(array->detach(), values);
  }
}

void save_known_state(torch::optim::Optimizer& optimizer, const StateWriter& out) {
  for (size_t index = 0; const auto& group : optimizer.param_groups()) {
    out.in("options").add_text(std::to_string(index++),
                               archive_of([&](auto& archive) { group.options().serialize(archive); }));
  }
  for (size_t index = 0; const at::Tensor& parameter : parameters_of(optimizer)) {
    const StateWriter one = out.in(key_of("state/", index++));
    const auto found = optimizer.state().find(key_in_state(parameter));
    if (found == optimizer.state().end()) continue;
    int64_t none = 0;
    int64_t* steps = steps_in(found->second.get());
    one.add(Counts{{"steps", steps != nullptr ? steps : &none}});
    Tensors arrays;
    for (const at::Tensor* array : arrays_in(found->second.get())) arrays.push_back(*array);
    one.add(arrays);
  }
}

// `rates` has an entry for each group that was saved. The first `kept_groups` groups keep their options.
Part::Restore check_known_state(torch::optim::Optimizer& optimizer, const StateReader& in,
                                const std::vector<double>& rates, size_t kept_groups) {
  TORCH_CHECK_VALUE(empty_state_of(optimizer) != nullptr, "it was saved with another kind of optimizer");
  std::vector<std::shared_ptr<torch::optim::OptimizerOptions>> options;
  std::unordered_set<const void*> in_saved_groups;
  for (const auto& group : std::span(optimizer.param_groups()).first(rates.size())) {
    const size_t index = options.size();
    options.emplace_back(group.options().clone())
        ->serialize(*archive_in(in.in("options").text(std::to_string(index)), at::kCPU));
    for (const at::Tensor& parameter : group.params()) in_saved_groups.insert(identity_of(parameter));
  }
  const size_t arrays_each = arrays_in(empty_state_of(optimizer).get()).size();
  std::vector<SavedState> states;
  for (size_t index = 0; const at::Tensor& parameter : parameters_of(optimizer)) {
    const StateReader one = in.in(key_of("state/", index++));
    if (!one.has("steps")) continue;
    SavedState& saved = states.emplace_back(SavedState{.parameter = parameter});
    one.read({{"steps", &saved.steps}});
    while (saved.arrays.size() < arrays_each) {
      const std::string key = std::to_string(saved.arrays.size());
      saved.arrays.push_back(one.has(key)
                                 ? one.deferred_tensor(key, parameter.sizes(), one.deferred_tensor(key).scalar_type())
                                 : at::Tensor());
    }
  }
  return [&optimizer, options, states, in_saved_groups, kept_groups] {
    // Adagrad cannot step a parameter of a newer group without the state that it was built with.
    const bool keeps_newer = typeid(optimizer) == typeid(torch::optim::Adagrad);
    std::unordered_set<const void*> overwritten;
    for (const SavedState& saved : states) overwritten.insert(identity_of(saved.parameter));
    for (auto entry = optimizer.state().begin(); entry != optimizer.state().end();) {
      const bool stays = overwritten.contains(entry->first) || (keeps_newer && !in_saved_groups.contains(entry->first));
      entry = stays ? std::next(entry) : optimizer.state().erase(entry);
    }
    for (const SavedState& saved : states) restore_state(optimizer, saved);
    for (size_t group = kept_groups; group < options.size(); ++group)
      optimizer.param_groups()[group].set_options(options[group]->clone());
  };
}

}  // namespace

std::vector<at::Tensor*> arrays_in(torch::optim::OptimizerParamState* state) {
  namespace optim = torch::optim;
  if (auto* its = dynamic_cast<optim::AdagradParamState*>(state)) return {&its->sum()};
  if (auto* its = dynamic_cast<optim::SGDParamState*>(state)) return {&its->momentum_buffer()};
  if (auto* its = dynamic_cast<optim::AdamParamState*>(state))
    return {&its->exp_avg(), &its->exp_avg_sq(), &its->max_exp_avg_sq()};
  if (auto* its = dynamic_cast<optim::AdamWParamState*>(state))
    return {&its->exp_avg(), &its->exp_avg_sq(), &its->max_exp_avg_sq()};
  if (auto* its = dynamic_cast<optim::RMSpropParamState*>(state))
    return {&its->square_avg(), &its->momentum_buffer(), &its->grad_avg()};
  return {};
}

void StockAdapter::save_unknown_state(const StateWriter& out) {
  const std::string bytes = archive_of([&](auto& archive) { optimizer().save(archive); });
  out.add_text("archive", bytes);
  if (const auto* stateful = dynamic_cast<Stateful*>(&optimizer())) {
    int64_t is_stateful = 1;
    out.add(Counts{{"is_stateful", &is_stateful}});
    return out.in("own").add(stateful->state_dict());
  }
  const torch::optim::Optimizer& stock = optimizer();
  // LibTorch's base class has a save() that writes nothing.
  if (!archive_in(bytes, at::kCPU)->keys().empty()) return;
  throw CheckpointError(c10::str(
      "ampguard: the optimizer ", c10::demangle(typeid(stock).name()),
      " saves nothing, so a resumed run would lose its state. Give it a save() and a load(), or derive it from "
      "ampguard::Stateful too, with an empty state_dict() if it has no state."));
}

NamedTensors StockAdapter::borrowed_state() {
  NamedTensors state;
  const StateWriter out = StateWriter(state).in("stock");
  std::vector<double> rates;
  for (const auto& group : optimizer().param_groups()) rates.push_back(group.options().get_lr());
  out.add_text("layout", layout(rates.size()));
  if (empty_state_of(optimizer()) != nullptr) {
    save_known_state(optimizer(), out);
  } else {
    save_unknown_state(out);
  }
  out.add_numbers("rates", rates);
  out.add_numbers("clipping", values_of(clipping_.numbers()));
  Tensors masters;
  for (const at::Tensor& parameter : parameters_of(optimizer())) masters.push_back(master_of(parameter));
  out.in("master").add(masters);
  save_base_rates(out);
  return state;
}

Part::Restore StockAdapter::check_state(const StateReader& outer) {
  const StateReader in = outer.in("stock");
  const std::vector<double> rates = in.has("rates") ? in.numbers("rates") : std::vector<double>();
  // A Checkpoint may have put the known state in another order. Each of its arrays is checked against its parameter.
  const auto has_this_layout = [&] {
    const std::string then = without_grouping(in.text("layout"));
    const std::string now = without_grouping(layout(rates.size()));
    return in.has("archive") ? then == now : without_order(then) == without_order(now);
  };
  TORCH_CHECK_VALUE(in.has("layout") && rates.size() <= optimizer().param_groups().size() && has_this_layout(),
                    "it was saved with another kind of optimizer, or with other parameter groups");
  accept_newer_groups(outer, rates.size());
  const size_t kept_groups = groups_that_keep_their_options(outer);
  const at::Tensor saved = in.has("clipping") ? in.tensor("clipping", {2}, at::kDouble) : at::Tensor();
  const Clipping thresholds = saved.defined() && !in.allowed().other_rates ? Clipping::from_numbers(saved) : clipping_;
  const Tensors parameters = parameters_of(optimizer());
  Part::Restore known = [] {};
  if (in.has("archive")) {
    // An archive can be checked only by loading it.
    const auto archive = archive_in(in.text("archive"), parameters.empty() ? at::kCPU : parameters.front().device());
    auto* stateful = dynamic_cast<Stateful*>(&optimizer());
    int64_t was_stateful = 0;
    in.read_if_there({{"is_stateful", &was_stateful}});
    TORCH_CHECK_VALUE(stateful != nullptr || was_stateful == 0, "its optimizer was Stateful, and this one is not");
    if (stateful != nullptr && was_stateful == 0)
      outer.report_change("its state_dict() was not saved, and stays as it is");
    const auto prepare_undo = [this] {
      NamedTensors state = borrowed_state();
      for (auto& item : state) *item = item.key().starts_with("stock/own/") ? item->detach().cpu().clone() : *item;
      return [this, state] { roll_back_to(state); };
    };
    const auto run = [=, this, own = in.in("own").tensors()] {
      load_archive(*archive, rates, kept_groups);
      if (was_stateful != 0) stateful->load_state_dict(own);
    };
    in.context().attempts.push_back({.prepare_undo = prepare_undo, .run = run});
  } else {
    known = check_known_state(optimizer(), in, rates, kept_groups);
  }
  in.context().last.emplace_back([this] { complete_state(); });
  return [this, known, thresholds = thresholds.checked(), masters = check_masters(parameters, in.in("master")),
          bases = check_base_rates(in, kept_groups)] {
    known();
    bases();
    clipping_ = thresholds;
    masters();
  };
}

Part::Restore StockAdapter::check_masters(const Tensors& parameters, const StateReader& in) {
  Tensors saved;
  for (const at::Tensor& parameter : parameters) {
    const std::string key = std::to_string(saved.size());
    saved.push_back(in.has(key) ? in.deferred_tensor(key, parameter.sizes(), at::kFloat) : at::Tensor());
    if (saved.back().defined()) in.context().masters[identity_of(parameter)] = saved.back();
    // A weight that has become narrow gets a master of NaNs, as a place for the bits that the load would lose.
    if (!saved.back().defined() && in.allowed().other_precision && is_narrow(parameter.scalar_type()) &&
        parameter.requires_grad())
      saved.back() = at::full({}, NAN, at::kFloat).expand(parameter.sizes());
  }
  return [this, parameters, saved] {
    for (size_t index = 0; index < parameters.size(); ++index) {
      // The old master goes first, so that both are never held at once.
      track_master(parameters[index]).values.reset();
      if (saved[index].defined()) track_master(parameters[index]).values = fetched(saved[index]);
    }
  };
}

void StockAdapter::save_group(size_t group, const StateWriter& out) {
  // A program's own class of options may be unable to serialize itself, which is no error here.
  error_of([&] {
    out.add_text("options",
                 archive_of([&](auto& archive) { optimizer().param_groups()[group].options().serialize(archive); }));
  });
}

void StockAdapter::add_saved_group(const Tensors& parameters, const StateReader& in) {
  std::unique_ptr<torch::optim::OptimizerOptions> options = optimizer().defaults().clone();
  options->serialize(*archive_in(in.text("options"), at::kCPU));
  optimizer().param_groups().emplace_back(parameters, std::move(options));
}

// LibTorch's own load checks neither the class nor the shapes.
std::string StockAdapter::layout(size_t groups) const {
  const torch::optim::Optimizer& stock = optimizer();
  std::string layout = c10::demangle(typeid(stock).name());
  for (const auto& group : std::span(stock.param_groups()).first(groups)) {
    layout += " |";
    for (const at::Tensor& parameter : group.params()) layout += c10::str(" ", parameter.sizes());
  }
  return layout;
}

void StockAdapter::roll_back_to(const NamedTensors& state) {
  const StateReader reader(state, "the optimizer's earlier state");
  const Part::Restore restore = check_state(reader);
  for (const LoadContext::Attempt& attempt : reader.context().attempts) attempt.run();
  restore();
}

// `rates` has an entry for each group that was saved. The first `kept_groups` groups keep their options.
void StockAdapter::load_archive(torch::serialize::InputArchive& archive, const std::vector<double>& rates,
                                size_t kept_groups) {
  auto& groups = optimizer().param_groups();
  auto previous_state = std::exchange(optimizer().state(), {});
  std::vector<torch::optim::OptimizerParamGroup> previous_groups = groups;
  ScopeGuard on_error([&] {
    optimizer().state() = std::move(previous_state);
    groups = std::move(previous_groups);
  });
  while (groups.size() > rates.size()) groups.pop_back();
  // LibTorch moves a tied parameter's state out of the archive once for each listing, and ends up with a null. So
  // the later listings go to stand-ins.
  std::unordered_set<const void*> seen;
  for (auto& group : groups) {
    for (at::Tensor& parameter : group.params()) {
      if (!seen.insert(identity_of(parameter)).second) parameter = parameter.detach();
    }
  }
  optimizer().load(archive);
  on_error.release();
  for (auto entry = optimizer().state().begin(); entry != optimizer().state().end();) {
    entry = seen.contains(entry->first) ? std::next(entry) : optimizer().state().erase(entry);
  }
  for (size_t group = kept_groups; group < groups.size(); ++group) {
    previous_groups[group].set_options(groups[group].options().clone());
    // Some releases of LibTorch do not load a group's options.
    previous_groups[group].options().set_lr(rates[group]);
  }
  groups = std::move(previous_groups);
  // Adagrad cannot step a parameter of a newer group without the state that it was built with.
  for (auto& [key, state] : previous_state) {
    const bool is_adagrads = dynamic_cast<torch::optim::AdagradParamState*>(state.get()) != nullptr;
    if (!seen.contains(key) && is_adagrads) optimizer().state()[key] = std::move(state);
  }
}

}  // namespace ampguard::internal
