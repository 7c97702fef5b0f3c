// The part of StockAdapter that saves and loads. stock_state.h knows the state of LibTorch's own classes.
#include <torch/optim.h>

#include <span>

#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/core/stateful.h"
#include "ampguard/io/checkpoint_file.h"
#include "ampguard/optim/internal/stock_adapter.h"
#include "ampguard/optim/internal/stock_state.h"

namespace ampguard::internal {
namespace {

// LibTorch prints sizes with the separators of the program's global locale.
std::string without_grouping(std::string layout) {
  std::erase_if(layout, [](char letter) { return letter == ',' || letter == '.' || letter == '\''; });
  return layout;
}

}  // namespace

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
  if (has_known_state(optimizer())) {
    save_known_state(optimizer(), out);
  } else {
    save_unknown_state(out);
  }
  out.add_numbers("rates", rates);
  out.add_numbers("clipping",
                  {clipping().max_norm.value_or(Clipping::kUnset), clipping().max_value.value_or(Clipping::kUnset)});
  masters_.save(parameters_of(optimizer()), out.in("master"));
  save_base_rates(out);
  return state;
}

Part::Restore StockAdapter::check_state(const StateReader& outer) {
  const StateReader in = outer.in("stock");
  const std::vector<double> rates = in.has("rates") ? in.numbers("rates") : std::vector<double>();
  TORCH_CHECK_VALUE(in.has("layout") && rates.size() <= optimizer().param_groups().size() &&
                        without_grouping(in.text("layout")) == without_grouping(layout(rates.size())),
                    "it was saved with another kind of optimizer, or with other parameter groups");
  note_newer_groups(outer, rates.size());
  const size_t as_they_are = groups_that_keep_their_options(outer);
  Clipping thresholds = clipping();
  if (const at::Tensor saved = in.optional("clipping", {2}, at::kDouble);
      saved.defined() && !in.allowed().other_rates) {
    thresholds = {.max_norm = Clipping::unless_unset(saved[0].item<double>()),
                  .max_value = Clipping::unless_unset(saved[1].item<double>())};
  }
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
      return [this, state] { go_back_to(state); };
    };
    const auto run = [=, this, own = in.in("own").tensors()] {
      load_whole(*archive, rates, as_they_are);
      if (was_stateful != 0) stateful->load_state_dict(own);
    };
    in.context().attempts.push_back({.prepare_undo = prepare_undo, .run = run});
  } else {
    known = check_known_state(optimizer(), in, rates, as_they_are);
  }
  in.context().last.emplace_back([this] { complete_known_state(optimizer()); });
  return [this, known, thresholds = thresholds.checked(), masters = masters_.check(parameters, in.in("master")),
          bases = check_base_rates(in, as_they_are)] {
    known();
    bases();
    clipping_ = thresholds;
    masters();
  };
}

void StockAdapter::save_group(size_t group, const StateWriter& out) {
  // A program's own class of options need not be able to.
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

NamedNumbers StockAdapter::options_of(std::optional<size_t> group) {
  if (group) return numbers_in(optimizer().param_groups()[*group].options());
  return {{"max_grad_norm", clipping_.max_norm.value_or(Clipping::kUnset)},
          {"max_grad_value", clipping_.max_value.value_or(Clipping::kUnset)}};
}

void StockAdapter::set_options_of(std::optional<size_t> group, const NamedNumbers& options) {
  if (group) {
    set_numbers_in(optimizer().param_groups()[*group].options(), options);
    return complete_known_state(optimizer());
  }
  set_clipping({.max_norm = Clipping::unless_unset(options.at(0).second),
                .max_value = Clipping::unless_unset(options.at(1).second)});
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

void StockAdapter::go_back_to(const NamedTensors& state) {
  const StateReader reader(state, "the optimizer's earlier state");
  const Part::Restore restore = check_state(reader);
  for (const LoadContext::Attempt& attempt : reader.context().attempts) attempt.run();
  restore();
}

// There is a rate for each group that was saved. The first `as_they_are` keep their options.
void StockAdapter::load_whole(torch::serialize::InputArchive& archive, const std::vector<double>& rates,
                              size_t as_they_are) {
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
  for (size_t group = as_they_are; group < groups.size(); ++group) {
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
