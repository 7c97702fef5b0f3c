#include "ampguard/optim/internal/stock_adapter.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/ones_like.h>
#include <c10/core/GradMode.h>
#include <torch/optim.h>

#include "ampguard/core/internal/device_access.h"
#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/multi_tensor.h"
#include "ampguard/core/internal/operator_observers.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/io/internal/parameter_registry.h"
#include "ampguard/optim/internal/memory_map.h"
#include "ampguard/optim/internal/unspent_gradients.h"

namespace ampguard::internal {
namespace {

using Pairs = std::vector<std::pair<at::Tensor, at::Tensor>>;

// Clips as clip_grad_norm_ and then clip_grad_value_ do. `norm` is over all gradients.
void clip(const Tensors& parameters, const Clipping& clipping, double norm) {
  const at::NoGradGuard no_grad;
  const double factor = clipping.max_norm ? std::min(*clipping.max_norm / (norm + 1e-6), 1.0) : 1;
  if (factor == 1 && !clipping.max_value) return;
  MultiTensorApply multi_apply(factor);
  Tensors clipped;
  Pairs to_clamp;
  for (const at::Tensor& parameter : parameters) {
    at::Tensor& gradient = clipped.emplace_back(parameter.grad());
    if (!gradient.defined()) continue;
    gradient = gradient.is_sparse() ? gradient.mul(factor).coalesce() : multi_apply.product(gradient.resolve_conj());
    if (clipping.max_value) to_clamp.emplace_back(real_view_of(gradient), real_view_of(gradient));
  }
  multi_apply.launch();
  update_coalesced(to_clamp, [limit = clipping.max_value.value_or(0)](const at::Tensor& values, const at::Tensor&) {
    values.clamp_(-limit, limit);
  });
  for (size_t index = 0; index < parameters.size(); ++index) parameters[index].mutable_grad() = clipped[index];
}

// Leaves the gradients unscaled and in fp32 or wider, with each sparse row listed once.
void unscale_gradients(const Tensors& parameters, const ScaleInputs& inputs) {
  const at::NoGradGuard no_grad;
  const bool divides = !inputs.already_unscaled || inputs.divisor != 1;
  MultiTensorApply multi_apply;
  if (divides) {
    const at::Tensor scale = inputs.scale->next_scale().to(at::kDouble);
    multi_apply = MultiTensorApply(
        ((inputs.already_unscaled ? at::ones_like(scale) : scale) * inputs.divisor).reciprocal().to(at::kFloat));
  }
  const ScopeGuard launch([&] { multi_apply.launch(); });
  for (const at::Tensor& parameter : parameters) {
    at::Tensor& gradient = parameter.mutable_grad();
    if (!gradient.defined()) continue;
    TORCH_CHECK(gradient.device() == inputs.device, "ampguard: the scaler is on ", inputs.device,
                ", but a gradient is on ", gradient.device());
    if (divides || gradient.is_sparse() || is_narrow(gradient.scalar_type())) multiply_gradient(gradient, multi_apply);
  }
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

// LibTorch steps a tied parameter once for each listing. So its later listings go to stand-ins, which have no gradient
// and leave the other parameters at their positions.
void step_each_once(torch::optim::Optimizer& optimizer) {
  std::vector<std::pair<at::Tensor*, at::Tensor>> repeats;
  const ScopeGuard put_back([&] {
    for (auto& [listing, parameter] : repeats) *listing = std::move(parameter);
  });
  std::unordered_set<const void*> seen;
  for (auto& group : optimizer.param_groups()) {
    for (at::Tensor& listing : group.params()) {
      if (!seen.insert(identity_of(listing)).second) listing = repeats.emplace_back(&listing, listing).second.detach();
    }
  }
  optimizer.step();
}

// Calls `visit` with the name of each option but the rate, and a reference to it.
template <class Options, class Visit>
void visit_options_as(torch::optim::OptimizerOptions& given, const Visit& visit) {
  auto* options = dynamic_cast<Options*>(&given);
  if (options == nullptr) return;
  visit("weight_decay", options->weight_decay());
  if constexpr (requires { options->momentum(); }) visit("momentum", options->momentum());
  if constexpr (requires { options->dampening(); }) visit("dampening", options->dampening());
  if constexpr (requires { options->nesterov(); }) visit("nesterov", options->nesterov());
  if constexpr (requires { options->betas(); }) {
    visit("betas.first", std::get<0>(options->betas()));
    visit("betas.second", std::get<1>(options->betas()));
    visit("amsgrad", options->amsgrad());
  }
  if constexpr (requires { options->eps(); }) visit("eps", options->eps());
  if constexpr (requires { options->alpha(); }) visit("alpha", options->alpha());
  if constexpr (requires { options->centered(); }) visit("centered", options->centered());
  if constexpr (requires { options->lr_decay(); }) visit("lr_decay", options->lr_decay());
}

template <class Visit>
void visit_options(torch::optim::OptimizerOptions& options, const Visit& visit) {
  visit_options_as<torch::optim::SGDOptions>(options, visit);
  visit_options_as<torch::optim::AdamOptions>(options, visit);
  visit_options_as<torch::optim::AdamWOptions>(options, visit);
  visit_options_as<torch::optim::AdagradOptions>(options, visit);
  visit_options_as<torch::optim::RMSpropOptions>(options, visit);
}

NamedNumbers numbers_in(torch::optim::OptimizerOptions& options) {
  NamedNumbers numbers;
  // A program's own class of options need not have a rate.
  if (error_of([&] { numbers.emplace_back("lr", options.get_lr()); })) return numbers;
  visit_options(options, [&](const char* name, double value) { numbers.emplace_back(name, value); });
  return numbers;
}

}  // namespace

StockAdapter::Master& StockAdapter::track_master(const at::Tensor& parameter) {
  Master& master = masters_[identity_of(parameter)];
  if (master.hooks) return master;
  const auto set = [&master, weak = WeakTensor(parameter)](const at::Tensor& loaded) {
    const at::Tensor weight = weak.lock();
    const bool needs_one = is_narrow(weight.scalar_type()) && (master.values.defined() || weight.requires_grad());
    master.values = needs_one ? loaded.detach().to(at::kFloat, /*non_blocking=*/false, /*copy=*/true) : at::Tensor();
  };
  const auto before_a_cast = [this, weak = WeakTensor(parameter)] {
    const at::Tensor weight = weak.lock();
    const at::Tensor values = master_of(weight);
    return values.defined() && is_narrow(weight.scalar_type()) ? reconciled(values.to(weight.device()), weight)
                                                               : at::Tensor();
  };
  master.hooks = register_master_hooks(parameter, {.set = set, .before_a_cast = before_a_cast});
  return master;
}

at::Tensor StockAdapter::master_of(const at::Tensor& parameter) const {
  const auto master = masters_.find(identity_of(parameter));
  const at::Tensor values = master != masters_.end() ? master->second.values : at::Tensor();
  return values.defined() && values.sizes() == parameter.sizes() ? values : at::Tensor();
}

void StockAdapter::follow(torch::optim::Optimizer& moved) {
  follow_move_to(moved);
  const Tensors parameters = parameters_of(moved);
  for (const at::Tensor& parameter : parameters) track_master(parameter);
  if (masters_.size() != parameters.size()) {
    std::unordered_set<const void*> listed;
    for (const at::Tensor& parameter : parameters) listed.insert(identity_of(parameter));
    std::erase_if(masters_, [&](const auto& master) { return !listed.contains(master.first); });
  }
  // A group's rate may have changed before the adapter first sees it, but the optimizer's defaults have not.
  auto& groups = moved.param_groups();
  for (size_t group = groups.size(); group-- > 0;) {
    if (start_options().knows_built(group)) break;
    const bool has_defaults = groups.size() == 1 && defaults_of(moved) != nullptr;
    start_options().record_built(group, numbers_in(has_defaults ? moved.defaults() : groups[group].options()));
  }
}

void StockAdapter::fill_step_lists() {
  step_lists().parameters = parameters_of(optimizer());
  for (const at::Tensor& parameter : step_lists().parameters) {
    const std::shared_ptr<GradientState> state = parameter.grad().defined() ? GradientState::of(parameter) : nullptr;
    TORCH_CHECK_VALUE(state.use_count() != 1, "ampguard: a parameter of the optimizer has a gradient, but is ",
                      "not a floating leaf that autograd could give one");
    step_lists().states.push_back(state.get());
  }
}

// Overlapping masters would each be stepped alone, and the last would overwrite the others.
void StockAdapter::refuse_overlapping_masters(const Tensors& parameters) {
  const auto gets_a_master = [&](const at::Tensor& parameter) {
    return is_narrow(parameter.scalar_type()) && parameter.grad().defined() && !master_of(parameter).defined();
  };
  if (std::ranges::none_of(parameters, gets_a_master)) return;
  const SharedNames listed = names();
  MemoryMap map;
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (!is_narrow(parameters[index].scalar_type())) continue;
    map.check_apart(parameters[index], listed->at(index));
    map.insert(parameters[index], listed->at(index));
  }
}

// The program may have stepped the optimizer unseen. Only Adagrad has state before its first step.
bool StockAdapter::may_have_begun() const {
  return OptimizerAdapter::may_have_begun() ||
         (dynamic_cast<torch::optim::Adagrad*>(&optimizer()) == nullptr && !optimizer().state().empty());
}

SharedNames StockAdapter::names() {
  std::vector<std::string> names;
  std::unordered_map<const void*, std::pair<size_t, size_t>> first_places;
  for (size_t group = 0; group < optimizer().param_groups().size(); ++group) {
    const Tensors& parameters = optimizer().param_groups()[group].params();
    for (size_t index = 0; index < parameters.size(); ++index) {
      const auto [first, is_first] = first_places.try_emplace(identity_of(parameters[index]), group, index);
      const auto [first_group, first_index] = first->second;
      // Two groups have two sets of options, and nothing says which of them is meant.
      TORCH_CHECK_VALUE(first_group == group, "ampguard: parameter '", positional_name(group, index),
                        "' is already in a group, as '", positional_name(first_group, first_index),
                        "'; take it out of one of the two");
      if (is_first) names.push_back(positional_name(group, index));
    }
  }
  return std::make_shared<const std::vector<std::string>>(std::move(names));
}

SharedDecision StockAdapter::step(const ScaleInputs& inputs) {
  const auto is_fp64 = [](const at::Tensor& parameter) { return parameter.scalar_type() == at::kDouble; };
  refuse_capture(inputs.device, "the step of a torch::optim optimizer",
                 "The host decides whether to call it. Use one of ampguard's optimizers.");
  const Tensors parameters = parameters_of(optimizer());
  refuse_overlapping_masters(parameters);
  start_options().record_first_step();
  unscale_gradients(parameters, inputs);
  ScaleInputs unscaled = inputs;
  unscaled.already_unscaled = true;
  unscaled.divisor = 1;
  // Any optimizer but SGD may square its gradients, so a step is skipped if an unclipped square would overflow fp32.
  const bool is_clipped = std::min(clipping().max_norm.value_or(INFINITY), clipping().max_value.value_or(INFINITY)) <
                          std::sqrt(std::numeric_limits<float>::max());
  unscaled.keeps_squares = dynamic_cast<torch::optim::SGD*>(&optimizer()) == nullptr && !is_clipped &&
                           !std::ranges::all_of(parameters, is_fp64);
  SharedDecision decision = gradient_check_.check(parameters, names(), unscaled);
  if (decision->read().outcome != kernels::Outcome::kApplied) return decision;
  clip(parameters, clipping(), decision->read().norm);
  apply(inputs);
  return decision;
}

void StockAdapter::apply(const ScaleInputs& /*inputs*/) {
  densify_state(optimizer(), parameters_of(optimizer()));
  step_on_masters();
}

NamedTensors StockAdapter::averaged_parameters(const torch::nn::Module& model) {
  NamedTensors weights;
  for (const auto& item : model.named_parameters()) {
    if (item->is_floating_point()) weights.insert(item.key(), item.value());
  }
  return weights;
}

void StockAdapter::load_local_weights(const torch::nn::Module& model, const NamedTensors& local) {
  const NamedTensors weights = model.named_parameters();
  for (const auto& item : local) shards().load(weights[item.key()], *item);
}

void StockAdapter::check_has_ema() const {
  TORCH_CHECK_VALUE(false, "ampguard: only ampguard's optimizers keep an EMA; use a WeightAverage with SwappedWeights");
}

// The masters stand in for the parameters during the step, so that the optimizer's state is fp32 too.
void StockAdapter::step_on_masters() {
  const at::NoGradGuard no_grad;
  Tensors parameters;
  Pairs masters;  // Each pair is a master and its parameter's narrow storage.
  for (const at::Tensor& parameter : parameters_of(optimizer())) {
    if (!is_narrow(parameter.scalar_type()) || !parameter.grad().defined()) continue;
    const at::Tensor known = master_of(parameter);
    at::Tensor values = known.defined() ? known.to(parameter.device()) : widened(parameter.detach());
    if (!values.is_non_overlapping_and_dense()) values = values.clone();
    track_master(parameters.emplace_back(parameter)).values = values;
    masters.emplace_back(values, unversioned(parameter));
    const auto state = optimizer().state().find(key_in_state(parameter));
    if (state == optimizer().state().end()) continue;
    // The state may be narrow: Adagrad makes it when it is built, and any optimizer may have been stepped or loaded
    // before it had masters.
    for (at::Tensor* array : arrays_in(state->second.get())) {
      if (array->defined()) *array = widened(*array);
    }
  }
  update_coalesced(
      masters, [](const at::Tensor& master, const at::Tensor& narrow) { master.copy_(reconciled(master, narrow)); });
  const ScopeGuard swap_back([&] {
    Pairs stepped;
    for (size_t index = 0; index < parameters.size(); ++index) {
      stepped.emplace_back(masters[index].second, unversioned(parameters[index]));
      parameters[index].set_data(masters[index].second);
    }
    update_coalesced(stepped, [](const at::Tensor& narrow, const at::Tensor& master) {
      narrow.copy_(narrowed(master, narrow.scalar_type()));
    });
  });
  for (size_t index = 0; index < parameters.size(); ++index) parameters[index].set_data(masters[index].first);
  WriteWatch::Storages written;
  ScopeGuard on_error([&] { step_failed_midway() = step_failed_midway() || !written.empty(); });
  const WriteWatch watch(written);
  step_each_once(optimizer());
  on_error.release();
}

NamedNumbers StockAdapter::options_of(std::optional<size_t> group) {
  return group ? numbers_in(optimizer().param_groups()[*group].options()) : clipping_.numbers();
}

void StockAdapter::set_options_of(std::optional<size_t> group, const at::Tensor& values) {
  if (!group) return set_clipping(Clipping::from_numbers(values));
  torch::optim::OptimizerOptions& options = optimizer().param_groups()[*group].options();
  options.set_lr(values[0].item<double>());
  int64_t index = 0;
  visit_options(options, [&]<class Value>(const char* /*name*/, Value& value) {
    value = static_cast<Value>(values[++index].item<double>());
  });
  complete_state();
}

void StockAdapter::complete_state() {
  for (auto& group : optimizer().param_groups()) {
    std::map<std::string, bool> is_on;
    visit_options(group.options(), [&](const char* name, double value) { is_on[name] = value != 0; });
    // The flags follow the order of arrays_in(). RMSprop's momentum is second, and its mean gradient or Adam's largest
    // second moment is third.
    const std::array is_needed = {false, is_on["momentum"], is_on["centered"] || is_on["amsgrad"]};
    for (const at::Tensor& parameter : group.params()) {
      const auto state = optimizer().state().find(key_in_state(parameter));
      const std::vector<at::Tensor*> arrays =
          arrays_in(state != optimizer().state().end() ? state->second.get() : nullptr);
      for (size_t index = 1; index < arrays.size(); ++index) {
        if (is_needed.at(index) && !arrays[index]->defined()) *arrays[index] = at::zeros_like(*arrays[0]);
      }
    }
  }
}

}  // namespace ampguard::internal
