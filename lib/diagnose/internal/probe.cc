#include "ampguard/diagnose/internal/probe.h"

#include <ATen/ops/full_like.h>
#include <torch/csrc/autograd/autograd.h>

#include <unordered_set>

#include "ampguard/amp/internal/anomaly_mode.h"
#include "ampguard/amp/internal/evaluate.h"
#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/precision.h"

namespace ampguard::internal {
namespace {

NamedTensors trainable_parameters(const torch::nn::Module& model) {
  NamedTensors trainable;
  std::unordered_set<const void*> seen;
  for (const auto& item : model.named_parameters()) {
    if (item->requires_grad() && seen.insert(identity_of(*item)).second) trainable.insert(item.key(), item.value());
  }
  TORCH_CHECK_VALUE(!trainable.is_empty(), "ampguard: the model has no trainable parameters");
  return trainable;
}

}  // namespace

Probe::Probe(torch::nn::Module& model, const LossFunction& loss)
    : model_(model), loss_(loss), trainable_(trainable_parameters(model)), device_(trainable_.front()->device()) {}

at::Tensor Probe::loss(const Batch& batch, at::ScalarType precision) const {
  go_back();
  const at::AutoGradMode with_grad(true);
  const std::optional<Loss> loss = evaluate(loss_, batch, device_, precision);
  return loss ? widened(loss->mean) : at::Tensor();
}

void Probe::with_fp32_loss(const Batch& batch, const std::function<void(const at::Tensor&)>& use) const {
  std::vector<std::pair<at::Tensor, at::Tensor>> swapped;
  const ScopeGuard swap_back([&] {
    for (const auto& [tensor, narrow] : swapped) tensor.set_data(narrow);
  });
  for (const Tensors& tensors : {model_.parameters(), model_.buffers()}) {
    for (const at::Tensor& tensor : tensors) {
      if (!is_narrow(tensor.scalar_type())) continue;
      swapped.emplace_back(tensor, unversioned(tensor));
      tensor.set_data(widened(tensor.detach()));
    }
  }
  Batch wide;
  for (const at::Tensor& tensor : batch) wide.push_back(tensor.defined() ? widened(tensor) : tensor);
  use(loss(wide, at::kFloat));
}

Tensors Probe::gradients(const at::Tensor& loss, double scale) const {
  if (!loss.requires_grad()) return Tensors(trainable_.size());
  const ScopeGuard quiet = suspend_nan_check();
  return torch::autograd::grad({loss}, trainable_.values(), {at::full_like(loss, scale)}, /*retain_graph=*/true,
                               /*create_graph=*/false, /*allow_unused=*/true);
}

}  // namespace ampguard::internal
