#include "ampguard/optim/internal/optimizer_adapter.h"

#include "ampguard/core/internal/device_access.h"
#include "ampguard/optim/combine.h"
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

void OptimizerAdapter::check_takes_one_rate(const char* option) const {
  if (dynamic_cast<CombinedOptimizer*>(optimizer_) == nullptr &&
      dynamic_cast<CombinedStockOptimizer*>(optimizer_) == nullptr)
    return;
  const std::vector<double> bases = rates_.bases(optimizer());
  std::optional<double> first;
  for (size_t group = 0; group < optimizer().param_groups().size(); ++group) {
    const torch::optim::OptimizerOptions& options = optimizer().param_groups()[group].options();
    if (lr_factor_in(options) == 0) continue;
    const double rate = (group < bases.size() ? bases[group] : options.get_lr()) / lr_factor_in(options);
    if (!first) first = rate;
    constexpr double kRounding = 1e-9;
    TORCH_CHECK_VALUE(std::abs(rate - *first) <= kRounding * rate, "ampguard: ", option,
                      " is one rate for all groups, but the combined optimizers have ", *first, " and ", rate,
                      ". Leave it unset, so that each keeps its own.");
  }
}

void OptimizerAdapter::inherit_from(const OptimizerAdapter& earlier) {
  has_inherited_steps_ = has_inherited_steps_ || earlier.may_have_begun();
  for (const at::Tensor& parameter : parameters_of(earlier.optimizer())) {
    if (!parameter.grad().defined()) continue;
    const std::shared_ptr<GradientState> state = GradientState::of(parameter);
    if (!state->is_unspent(parameter.grad(), earlier.id())) state->spend(parameter.grad(), id());
  }
}

}  // namespace ampguard::internal
