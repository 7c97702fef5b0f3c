#include "ampguard/optim/internal/stock_adapter.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/GradMode.h>
#include <torch/optim.h>

#include "ampguard/core/internal/device_access.h"
#include "ampguard/core/internal/multi_tensor.h"
#include "ampguard/core/internal/operator_observers.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/optim/internal/memory_map.h"
#include "ampguard/optim/internal/stock_state.h"
#include "ampguard/optim/internal/unscaler.h"
#include "ampguard/optim/internal/unspent_gradients.h"

namespace ampguard::internal {
namespace {

using Pairs = std::vector<std::pair<at::Tensor, at::Tensor>>;

// As clip_grad_norm_ and then clip_grad_value_ do. `norm` is over all gradients.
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
    if (clipping.max_value) to_clamp.emplace_back(stored_numbers(gradient), stored_numbers(gradient));
  }
  multi_apply.launch();
  update_coalesced(to_clamp, [limit = clipping.max_value.value_or(0)](const at::Tensor& values, const at::Tensor&) {
    values.clamp_(-limit, limit);
  });
  for (size_t index = 0; index < parameters.size(); ++index) parameters[index].mutable_grad() = clipped[index];
}

// Makes them true gradients in fp32 or wider, with each sparse row once.
void make_true(const Tensors& parameters, const ScaleInputs& scaling) {
  const at::NoGradGuard no_grad;
  const bool divides = !scaling.already_unscaled || scaling.divisor != 1;
  MultiTensorApply multi_apply;
  if (divides) {
    const at::Tensor scale = scaling.scale->next_scale().to(at::kDouble);
    multi_apply = MultiTensorApply(
        ((scaling.already_unscaled ? at::ones_like(scale) : scale) * scaling.divisor).reciprocal().to(at::kFloat));
  }
  const ScopeGuard launch([&] { multi_apply.launch(); });
  for (const at::Tensor& parameter : parameters) {
    at::Tensor& gradient = parameter.mutable_grad();
    if (!gradient.defined()) continue;
    TORCH_CHECK(gradient.device() == scaling.device, "ampguard: the scaler is on ", scaling.device,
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

}  // namespace

void StockAdapter::follow(torch::optim::Optimizer& moved) {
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

void StockAdapter::fill_listing() {
  listing().parameters = parameters_of(optimizer());
  for (const at::Tensor& parameter : listing().parameters) {
    const std::shared_ptr<GradientState> state = parameter.grad().defined() ? GradientState::of(parameter) : nullptr;
    TORCH_CHECK_VALUE(state.use_count() != 1, "ampguard: a parameter of the optimizer has a gradient, but is ",
                      "not a floating leaf that autograd could give one");
    listing().states.push_back(state.get());
  }
}

// Each master would be stepped by itself, and the last would overwrite the others.
void StockAdapter::refuse_overlapping_masters(const Tensors& parameters) {
  const auto gets_a_master = [&](const at::Tensor& parameter) {
    return is_narrow(parameter.scalar_type()) && parameter.grad().defined() && !masters_.of(parameter).defined();
  };
  if (std::ranges::none_of(parameters, gets_a_master)) return;
  const SharedNames listed = names();
  MemoryMap map;
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (!is_narrow(parameters[index].scalar_type())) continue;
    map.check_apart(parameters[index], listed->at(index));
    map.enter(parameters[index], listed->at(index));
  }
}

SharedNames StockAdapter::names() {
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

SharedDecision StockAdapter::step(const ScaleInputs& scaling) {
  const auto is_fp64 = [](const at::Tensor& parameter) { return parameter.scalar_type() == at::kDouble; };
  refuse_capture(scaling.device, "the step of a torch::optim optimizer",
                 "The host decides whether to call it. Use ampguard's SGD, Adam or AdamW.");
  const Tensors parameters = parameters_of(optimizer());
  refuse_overlapping_masters(parameters);
  start_options().note_first_step();
  make_true(parameters, scaling);
  ScaleInputs strict = scaling;
  strict.already_unscaled = true;
  strict.divisor = 1;
  const bool is_clipped = std::min(clipping().max_norm.value_or(INFINITY), clipping().max_value.value_or(INFINITY)) <
                          std::sqrt(std::numeric_limits<float>::max());
  strict.keeps_squares = dynamic_cast<torch::optim::SGD*>(&optimizer()) == nullptr && !is_clipped &&
                         !std::ranges::all_of(parameters, is_fp64);
  SharedDecision decision = inspection_.check(parameters, names(), strict);
  if (decision->read().outcome != kernels::Outcome::kApplied) return decision;
  clip(parameters, clipping(), decision->read().norm);
  densify_state(optimizer(), parameters);
  step_on_masters();
  return decision;
}

NamedTensors StockAdapter::averaged_parameters(const torch::nn::Module& model) {
  NamedTensors weights;
  for (const auto& item : model.named_parameters()) {
    if (item->is_floating_point()) weights.insert(item.key(), item.value());
  }
  return weights;
}

void StockAdapter::load_local_weights(const torch::nn::Module& model, const NamedTensors& own) {
  const NamedTensors weights = model.named_parameters();
  for (const auto& item : own) shards().load(weights[item.key()], *item);
}

void StockAdapter::check_has_ema() const {
  TORCH_CHECK_VALUE(false, "ampguard: only ampguard's optimizers keep an EMA; use a WeightAverage with SwappedWeights");
}

// With the masters standing in for the parameters, so that the optimizer's state is fp32 too.
void StockAdapter::step_on_masters() {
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
  optimizer().step();
  on_error.release();
}

}  // namespace ampguard::internal
