#include "ampguard/optim/internal/optimizer_adapter.h"

#include "ampguard/core/internal/device_access.h"
#include "ampguard/optim/internal/unspent_gradients.h"

namespace ampguard::internal {

void OptimizerAdapter::step_by_itself() {
  UnspentGradients gradients(optimizer(), /*allows_unscaled_fp16=*/false);
  const Tensors& parameters = step_lists().parameters;
  const at::Device device = parameters.empty() ? at::kCPU : resolve_device(parameters.front().device());
  std::shared_ptr<LossScale> scale = gradients.scale();
  if (!scale || scale->device() != device) {
    if (!no_scaler_ || no_scaler_->device() != device)
      no_scaler_ = std::make_shared<LossScale>(device, GradScalerOptions{.enabled = false});
    scale = no_scaler_;
  }
  scale->step_and_update([&](const ScaleInputs& inputs) { return gradients.step(inputs); });
}

void OptimizerAdapter::inherit_spent_gradients(const OptimizerAdapter& earlier) const {
  for (const at::Tensor& parameter : parameters_of(earlier.optimizer())) {
    if (!parameter.grad().defined()) continue;
    const std::shared_ptr<GradientState> state = GradientState::of(parameter);
    if (!state->is_unspent(parameter.grad(), earlier.id())) state->spend(parameter.grad(), id());
  }
}

}  // namespace ampguard::internal
