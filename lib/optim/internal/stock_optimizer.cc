#include "ampguard/optim/internal/stock_optimizer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/GradMode.h>
#include <torch/optim.h>

#include <span>

#include "ampguard/base/internal/bulk.h"
#include "ampguard/base/internal/device.h"
#include "ampguard/base/internal/on_exit.h"
#include "ampguard/base/internal/packs.h"
#include "ampguard/base/internal/precision.h"
#include "ampguard/base/internal/write_watch.h"
#include "ampguard/checkpoint/checkpoint.h"
#include "ampguard/checkpoint/stateful.h"
#include "ampguard/optim/internal/due_gradients.h"
#include "ampguard/optim/internal/memory_map.h"
#include "ampguard/optim/internal/stock_state.h"

namespace ampguard::internal {
namespace {

using Pairs = std::vector<std::pair<at::Tensor, at::Tensor>>;

// A view of the real numbers that it holds.
at::Tensor reals_of(const at::Tensor& gradient) {
  const at::Tensor values = gradient.is_sparse() ? unmerged_values(gradient) : gradient;
  return values.is_complex() ? at::view_as_real(values) : values;
}

// Each gradient's values as one dense block of fp32, in any order, or undefined if there is none.
Tensors measurable(const Tensors& parameters, at::Device device) {
  Tensors blocks;
  Pairs conversions;
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& gradient = parameter.grad();
    at::Tensor& block = blocks.emplace_back();
    if (!gradient.defined()) continue;
    block = reals_of(gradient.is_sparse() ? gradient.coalesce() : gradient.resolve_conj()).to(device);
    if (block.scalar_type() == at::kFloat && block.is_non_overlapping_and_dense()) continue;
    block = conversions.emplace_back(at::empty_like(block, at::kFloat), block).first;
  }
  update_in_packs(conversions, [](const at::Tensor& block, const at::Tensor& values) { block.copy_(values); });
  return blocks;
}

// As clip_grad_norm_ and then clip_grad_value_ do. `norm` is over all gradients.
void clip(const Tensors& parameters, const Clipping& clipping, double norm) {
  const at::NoGradGuard no_grad;
  const double factor = clipping.max_norm ? std::min(*clipping.max_norm / (norm + 1e-6), 1.0) : 1;
  if (factor == 1 && !clipping.max_value) return;
  Bulk bulk(factor);
  Tensors clipped;
  Pairs to_clamp;
  for (const at::Tensor& parameter : parameters) {
    at::Tensor& gradient = clipped.emplace_back(parameter.grad());
    if (!gradient.defined()) continue;
    gradient = gradient.is_sparse() ? gradient.mul(factor).coalesce() : bulk.product(gradient.resolve_conj());
    if (clipping.max_value) to_clamp.emplace_back(reals_of(gradient), reals_of(gradient));
  }
  bulk.launch();
  update_in_packs(to_clamp, [limit = clipping.max_value.value_or(0)](const at::Tensor& values, const at::Tensor&) {
    values.clamp_(-limit, limit);
  });
  for (size_t index = 0; index < parameters.size(); ++index) parameters[index].mutable_grad() = clipped[index];
}

// Makes them true gradients in fp32 or wider, with each sparse row once.
void make_true(const Tensors& parameters, const Scaling& scaling) {
  const at::NoGradGuard no_grad;
  const bool divides = !scaling.already_unscaled || scaling.divisor != 1;
  Bulk bulk;
  if (divides) {
    const at::Tensor scale = scaling.scale->next_scale().to(at::kDouble);
    bulk =
        Bulk(((scaling.already_unscaled ? at::ones_like(scale) : scale) * scaling.divisor).reciprocal().to(at::kFloat));
  }
  const OnExit launch([&] { bulk.launch(); });
  for (const at::Tensor& parameter : parameters) {
    at::Tensor& gradient = parameter.mutable_grad();
    if (!gradient.defined()) continue;
    TORCH_CHECK(gradient.device() == scaling.device, "ampguard: the scaler is on ", scaling.device,
                ", but a gradient is on ", gradient.device());
    if (divides || gradient.is_sparse() || is_narrow(gradient.scalar_type())) multiply_gradient(gradient, bulk);
  }
}

// LibTorch prints sizes with the separators of the program's global locale.
std::string without_grouping(std::string layout) {
  std::erase_if(layout, [](char letter) { return letter == ',' || letter == '.' || letter == '\''; });
  return layout;
}

// SGD's momentum is as sparse as its first gradient, and cannot take a dense one, which is all that ranks exchange.
void densify_state(torch::optim::Optimizer& optimizer, const Tensors& parameters) {
  for (const at::Tensor& parameter : parameters) {
    const auto state = optimizer.state().find(key_in_state(parameter));
    if (state == optimizer.state().end() || !parameter.grad().defined() || parameter.grad().is_sparse()) continue;
    auto* sgd = dynamic_cast<torch::optim::SGDParamState*>(state->second.get());
    if (sgd != nullptr && sgd->momentum_buffer().is_sparse()) sgd->momentum_buffer(sgd->momentum_buffer().to_dense());
  }
}

}  // namespace

void StockOptimizer::follow(torch::optim::Optimizer& moved) {
  follow_move_to(moved);
  masters_.follow(parameters_of(moved));
  // Its rates may have been changed before we first meet it, but its defaults have not.
  const auto& groups = moved.param_groups();
  for (size_t group = groups.size(); group-- > 0;) {
    if (start_options().knows_built(group)) break;
    const bool has_defaults = groups.size() == 1 && defaults_of(moved) != nullptr;
    start_options().note_built(group,
                               numbers_in(has_defaults ? moved.defaults() : moved.param_groups()[group].options()));
  }
}

void StockOptimizer::fill_listing() {
  listing().parameters = parameters_of(optimizer());
  for (const at::Tensor& parameter : listing().parameters) {
    const std::shared_ptr<GradientState> state = parameter.grad().defined() ? GradientState::of(parameter) : nullptr;
    TORCH_CHECK_VALUE(state.use_count() != 1, "ampguard: a parameter of the optimizer has a gradient, but is ",
                      "not a floating leaf that autograd could give one");
    listing().states.push_back(state.get());
  }
}

// Each master would be stepped by itself, and the last would overwrite the others.
void StockOptimizer::refuse_overlapping_masters(const Tensors& parameters) {
  const auto gets_a_master = [&](const at::Tensor& parameter) {
    return is_narrow(parameter.scalar_type()) && parameter.grad().defined() && !masters_.of(parameter).defined();
  };
  if (std::ranges::none_of(parameters, gets_a_master)) return;
  const Names listed = names();
  MemoryMap map;
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (!is_narrow(parameters[index].scalar_type())) continue;
    map.check_apart(parameters[index], listed->at(index));
    map.enter(parameters[index], listed->at(index));
  }
}

Names StockOptimizer::names() {
  std::vector<std::string> names;
  std::unordered_set<const void*> seen;
  for (size_t group = 0; group < optimizer().param_groups().size(); ++group) {
    const Tensors& parameters = optimizer().param_groups()[group].params();
    for (size_t index = 0; index < parameters.size(); ++index) {
      if (seen.insert(identity_of(parameters[index])).second) names.push_back(positional_name(group, index));
    }
  }
  return std::make_shared<const std::vector<std::string>>(std::move(names));
}

SharedVerdict StockOptimizer::step(const Scaling& scaling) {
  const auto is_fp64 = [](const at::Tensor& parameter) { return parameter.scalar_type() == at::kDouble; };
  refuse_capture(scaling.device, "the step of a torch::optim optimizer",
                 "The host decides whether to call it. Use ampguard's SGD, Adam or AdamW.");
  const Tensors parameters = parameters_of(optimizer());
  refuse_overlapping_masters(parameters);
  start_options().note_first_step();
  make_true(parameters, scaling);
  Scaling strict = scaling;
  strict.already_unscaled = true;
  strict.divisor = 1;
  const bool is_clipped = std::min(clipping().max_norm.value_or(INFINITY), clipping().max_value.value_or(INFINITY)) <
                          std::sqrt(std::numeric_limits<float>::max());
  strict.keeps_squares = dynamic_cast<torch::optim::SGD*>(&optimizer()) == nullptr && !is_clipped &&
                         !std::ranges::all_of(parameters, is_fp64);
  SharedVerdict verdict = judge_gradients(parameters, names(), inspection_, strict);
  if (verdict->read().outcome != kernels::Outcome::kApplied) return verdict;
  clip(parameters, clipping(), verdict->read().norm);
  densify_state(optimizer(), parameters);
  step_on_masters();
  return verdict;
}

NamedTensors StockOptimizer::averaged_parameters(const torch::nn::Module& model) {
  NamedTensors weights;
  for (const auto& item : model.named_parameters()) {
    if (item->is_floating_point()) weights.insert(item.key(), item.value());
  }
  return weights;
}

void StockOptimizer::load_own_weights(const torch::nn::Module& model, const NamedTensors& own) {
  const NamedTensors weights = model.named_parameters();
  for (const auto& item : own) shards().load(weights[item.key()], *item);
}

NamedTensors StockOptimizer::own_ema() {
  TORCH_CHECK_VALUE(false, "ampguard: only ampguard's optimizers keep an EMA; use a WeightAverage with SwappedWeights");
}

void StockOptimizer::save_unknown_state(const StateWriter& out) {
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

NamedTensors StockOptimizer::borrowed_state() {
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

Part::Restore StockOptimizer::check_state(const StateReader& outer) {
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
    if (stateful != nullptr && was_stateful == 0) outer.tell("its state_dict() was not saved, and stays as it is");
    const auto prepare_undo = [this] {
      NamedTensors state = borrowed_state();
      for (auto& item : state) *item = item.key().starts_with("stock/own/") ? item->detach().cpu().clone() : *item;
      return [this, state] { go_back_to(state); };
    };
    const auto run = [=, this, own = in.in("own").all()] {
      load_whole(*archive, rates, as_they_are);
      if (was_stateful != 0) stateful->load_state_dict(own);
    };
    in.loading().attempts.push_back({.prepare_undo = prepare_undo, .run = run});
  } else {
    known = check_known_state(optimizer(), in, rates, as_they_are);
  }
  in.loading().last.emplace_back([this] { complete_known_state(optimizer()); });
  return [this, known, thresholds = thresholds.checked(), masters = masters_.check(parameters, in.in("master")),
          bases = check_base_rates(in, as_they_are)] {
    known();
    bases();
    clipping_ = thresholds;
    masters();
  };
}

void StockOptimizer::save_group(size_t group, const StateWriter& out) {
  // A program's own class of options need not be able to.
  error_of([&] {
    out.add_text("options",
                 archive_of([&](auto& archive) { optimizer().param_groups()[group].options().serialize(archive); }));
  });
}
void StockOptimizer::add_saved_group(const Tensors& parameters, const StateReader& in) {
  std::unique_ptr<torch::optim::OptimizerOptions> options = optimizer().defaults().clone();
  options->serialize(*archive_in(in.text("options"), at::kCPU));
  optimizer().param_groups().emplace_back(parameters, std::move(options));
}

NamedNumbers StockOptimizer::options_of(std::optional<size_t> group) {
  if (group) return numbers_in(optimizer().param_groups()[*group].options());
  return {{"max_grad_norm", clipping_.max_norm.value_or(Clipping::kUnset)},
          {"max_grad_value", clipping_.max_value.value_or(Clipping::kUnset)}};
}

void StockOptimizer::set_options_of(std::optional<size_t> group, const NamedNumbers& options) {
  if (group) {
    set_numbers_in(optimizer().param_groups()[*group].options(), options);
    return complete_known_state(optimizer());
  }
  set_clipping({.max_norm = Clipping::unless_unset(options.at(0).second),
                .max_value = Clipping::unless_unset(options.at(1).second)});
}

// LibTorch's own load checks neither the class nor the shapes.
std::string StockOptimizer::layout(size_t groups) const {
  const torch::optim::Optimizer& stock = optimizer();
  std::string layout = c10::demangle(typeid(stock).name());
  for (const auto& group : std::span(stock.param_groups()).first(groups)) {
    layout += " |";
    for (const at::Tensor& parameter : group.params()) layout += c10::str(" ", parameter.sizes());
  }
  return layout;
}

void StockOptimizer::go_back_to(const NamedTensors& state) {
  const StateReader reader(state, "the optimizer's earlier state");
  const Part::Restore restore = check_state(reader);
  for (const Loading::Attempt& attempt : reader.loading().attempts) attempt.run();
  restore();
}

// There is a rate for each group that was saved. The first `as_they_are` keep their options.
void StockOptimizer::load_whole(torch::serialize::InputArchive& archive, const std::vector<double>& rates,
                                size_t as_they_are) {
  auto& groups = optimizer().param_groups();
  auto previous_state = std::exchange(optimizer().state(), {});
  std::vector<torch::optim::OptimizerParamGroup> previous_groups = groups;
  OnExit on_error([&] {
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

// With the masters standing in for the parameters, so that the optimizer's state is fp32 too.
void StockOptimizer::step_on_masters() {
  const at::NoGradGuard no_grad;
  Tensors parameters;
  Pairs masters;  // each with its parameter's narrow storage
  for (const at::Tensor& parameter : parameters_of(optimizer())) {
    if (!is_narrow(parameter.scalar_type()) || !parameter.grad().defined()) continue;
    const at::Tensor known = masters_.of(parameter);
    at::Tensor values = known.defined() ? known.to(parameter.device()) : widened(parameter.detach());
    if (!values.is_non_overlapping_and_dense()) values = values.clone();
    masters_.set(parameters.emplace_back(parameter), values);
    masters.emplace_back(values, unversioned(parameter));
    const auto state = optimizer().state().find(key_in_state(parameter));
    if (state == optimizer().state().end()) continue;
    // Adagrad makes its state when it is built, and any other may have been stepped or loaded before it met a master.
    for (at::Tensor* array : arrays_in(state->second.get())) {
      if (array->defined()) *array = widened(*array);
    }
  }
  update_in_packs(masters,
                  [](const at::Tensor& master, const at::Tensor& narrow) { master.copy_(reconciled(master, narrow)); });
  const OnExit swap_back([&] {
    Pairs stepped;
    for (size_t index = 0; index < parameters.size(); ++index) {
      stepped.emplace_back(masters[index].second, unversioned(parameters[index]));
      parameters[index].set_data(masters[index].second);
    }
    update_in_packs(stepped, [](const at::Tensor& narrow, const at::Tensor& master) {
      narrow.copy_(narrowed(master, narrow.scalar_type()));
    });
  });
  for (size_t index = 0; index < parameters.size(); ++index) parameters[index].set_data(masters[index].first);
  WriteWatch::Memories written;
  OnExit on_error([&] { step_was_torn() = step_was_torn() || !written.empty(); });
  const WriteWatch watch(written);
  optimizer().step();
  on_error.release();
}

SharedVerdict judge_gradients(const Tensors& parameters, const Names& names, Transaction& transaction,
                              const Scaling& scaling) {
  const at::NoGradGuard no_grad;
  const c10::Stream stream = current_stream(scaling.device);
  const Tensors blocks = measurable(parameters, scaling.device);
  transaction.names = names;
  transaction.tensors.clear();
  for (const at::Tensor& values : blocks) {
    kernels::TensorSlot& slot = transaction.tensors.emplace_back();
    if (!values.defined()) continue;
    keep_for_stream(values, stream);
    slot.gradient = values.const_data_ptr();
    slot.size = values.numel();
  }
  return transaction.run(scaling, std::nullopt);
}

}  // namespace ampguard::internal
