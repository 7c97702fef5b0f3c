#include "harness/models.h"

#include <cmath>

#include "ampguard/distributed/gathered.h"

namespace ampguard::harness {
namespace {

at::Tensor loss_with_gradient(const Scripted& model, const at::Tensor& gradient) {
  const Gathered weights(model);
  // A hook sets the gradient, because a product with an infinite gradient would make the loss itself NaN.
  const at::Tensor zeros = model.w.to(at::kDouble) - model.w.detach();
  const auto as_scripted = [gradient](const at::Tensor& scale) { return scale * gradient.to(scale.device()); };
  if (zeros.requires_grad()) zeros.register_hook(as_scripted);
  return zeros.sum().to(at::kFloat) + 1;
}

}  // namespace

Batch gradient(const Values& values, int64_t count) {
  return {at::tensor(values, at::kDouble), at::scalar_tensor(count, at::kLong), at::scalar_tensor(1)};
}

Batch no_loss() { return {}; }

Batch nan_loss() { return {at::ones({1}), at::scalar_tensor(1, at::kLong), at::scalar_tensor(NAN)}; }

Scripted::Scripted(const Run& run, const Values& initial, at::ScalarType type)
    : w(register_parameter("w", run.tensor(initial, type))) {}

at::Tensor Scripted::loss(const Values& gradient) const {
  return loss_with_gradient(*this, at::tensor(gradient, at::kDouble));
}

LossFunction Scripted::loss_function() const {
  return [this](const Batch& batch) -> std::optional<Loss> {
    if (batch.empty()) return std::nullopt;
    return Loss(loss_with_gradient(*this, batch[0]) * batch.at(2).item<double>(), batch[1].item<int64_t>());
  };
}

torch::nn::Linear scalar_layer(const Run& run, double weight) {
  torch::nn::Linear layer(torch::nn::LinearOptions(1, 1).bias(false));
  layer->weight.detach().fill_(weight);
  layer->to(run.device());
  return layer;
}

torch::nn::BatchNorm1d batch_norm_layer(const Run& run) {
  torch::nn::BatchNorm1d layer(1);
  layer->to(run.device());
  return layer;
}

at::Tensor column(const Run& run, const Values& values) { return run.tensor(values).unsqueeze(1); }

}  // namespace ampguard::harness
