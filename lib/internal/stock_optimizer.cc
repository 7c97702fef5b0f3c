#include "ampguard/internal/stock_optimizer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/GradMode.h>
#include <torch/nn/module.h>

#include <unordered_set>

#include "ampguard/internal/device.h"
#include "ampguard/internal/fused_optimizer.h"
#include "ampguard/internal/on_exit.h"
#include "ampguard/internal/precision.h"

namespace ampguard::internal {
namespace {

// Its values as one dense block of a type that the measure kernel reads. Their order does not matter.
at::Tensor measurable(const at::Tensor& gradient) {
  at::Tensor values = gradient.is_sparse() ? gradient.coalesce().values() : gradient;
  if (values.is_complex()) values = at::view_as_real(values.resolve_conj());
  values = values.to(at::kFloat);
  return values.is_non_overlapping_and_dense() ? values : values.contiguous();
}

Names names_of(torch::optim::Optimizer& optimizer) {
  if (FusedOptimizer* fused = FusedOptimizer::behind(optimizer)) return fused->names();
  std::vector<std::string> names;
  std::unordered_set<const void*> seen;
  for (size_t group = 0; group < optimizer.param_groups().size(); ++group) {
    const Tensors& parameters = optimizer.param_groups()[group].params();
    for (size_t index = 0; index < parameters.size(); ++index) {
      if (seen.insert(parameters[index].unsafeGetTensorImpl()).second) names.push_back(positional_name(group, index));
    }
  }
  return std::make_shared<const std::vector<std::string>>(std::move(names));
}

}  // namespace

Tensors parameters_of(const torch::optim::Optimizer& optimizer) {
  Tensors parameters;
  std::unordered_set<const void*> seen;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (seen.insert(parameter.unsafeGetTensorImpl()).second) parameters.push_back(parameter);
    }
  }
  return parameters;
}

Tensors parameters_outside(const torch::nn::Module& model, const torch::optim::Optimizer& optimizer) {
  std::unordered_set<const void*> in_model;
  for (const at::Tensor& parameter : model.parameters()) in_model.insert(parameter.unsafeGetTensorImpl());
  Tensors others = parameters_of(optimizer);
  std::erase_if(others,
                [&](const at::Tensor& parameter) { return in_model.contains(parameter.unsafeGetTensorImpl()); });
  return others;
}

std::string positional_name(size_t group, size_t index) { return c10::str("group", group, ".parameter", index); }

void unscale_gradients(torch::optim::Optimizer& optimizer, const Scaling& scaling) {
  const Tensors parameters = parameters_of(optimizer);
  for (const at::Tensor& parameter : parameters) {
    TORCH_CHECK(!parameter.grad().defined() || parameter.grad().device() == scaling.device,
                "ampguard: the scaler is on ", scaling.device, ", but a gradient is on ", parameter.grad().device());
  }
  const at::NoGradGuard no_grad;
  const at::Tensor factor = (scaling.scale->next_scale().to(at::kDouble) * scaling.divisor).reciprocal().to(at::kFloat);
  for (const at::Tensor& parameter : parameters) {
    at::Tensor& gradient = parameter.mutable_grad();
    if (!gradient.defined()) continue;
    if (gradient.is_sparse()) {
      // Repeated rows are summed here, so that an overflow in their sum is there to be found.
      gradient = widened(gradient).coalesce().clone();
      gradient._values().mul_(factor);
    } else if (is_narrow(gradient.scalar_type()) || !gradient.is_non_overlapping_and_dense()) {
      gradient = widened(gradient) * factor;
    } else {
      gradient.mul_(factor);
    }
  }
}

SharedVerdict judge_gradients(torch::optim::Optimizer& optimizer, Transaction& transaction, const Scaling& scaling) {
  const at::NoGradGuard no_grad;
  const c10::Stream stream = current_stream(scaling.device);
  Tensors alive;
  transaction.names = names_of(optimizer);
  transaction.tensors.clear();
  for (const at::Tensor& parameter : parameters_of(optimizer)) {
    kernels::TensorSlot& slot = transaction.tensors.emplace_back();
    if (!parameter.grad().defined()) continue;
    const at::Tensor& values = alive.emplace_back(measurable(parameter.grad()).to(scaling.device));
    keep_for_stream(values, stream);
    slot.gradient = values.const_data_ptr();
    slot.size = values.numel();
  }
  return transaction.run(scaling, std::nullopt);
}

at::Tensor StockMasters::find(const at::Tensor& parameter) const {
  const auto found = entries_.find(parameter.unsafeGetTensorImpl());
  return found != entries_.end() ? found->second.master : at::Tensor();
}

void StockMasters::set(const at::Tensor& parameter, const at::Tensor& master) {
  entries_[parameter.unsafeGetTensorImpl()] = {.parameter = parameter, .master = master};
}

void StockMasters::step(torch::optim::Optimizer& optimizer) {
  const at::NoGradGuard no_grad;
  std::vector<std::pair<at::Tensor, at::Tensor>> swapped;  // each parameter, and its narrow storage
  const OnExit swap_back([&] {
    for (const auto& [parameter, narrow] : swapped) parameter.set_data(narrow.copy_(parameter));
  });
  for (const at::Tensor& parameter : parameters_of(optimizer)) {
    if (!is_narrow(parameter.scalar_type()) || !parameter.grad().defined()) continue;
    Entry& entry = entries_[parameter.unsafeGetTensorImpl()];
    const bool known = entry.master.defined() && entry.master.sizes() == parameter.sizes();
    entry = {
        .parameter = parameter,
        .master = known ? reconciled(entry.master.to(parameter.device()), parameter) : widened(parameter.detach())};
    swapped.emplace_back(parameter, parameter.variable_data());
    parameter.set_data(entry.master);
  }
  optimizer.step();
}

}  // namespace ampguard::internal
