#include "harness/upstream/python_scaler.h"

#include <torch/types.h>

#include <utility>

namespace ampguard::upstream {

PythonScaler::PythonScaler(harness::Run& run, const PythonScalerOptions& options)
    : run_(run),
      options_(options),
      scale_(torch::full({}, options.init_scale, torch::device(run.device()).dtype(torch::kFloat))),
      growth_tracker_(torch::zeros({}, torch::device(run.device()).dtype(torch::kInt))) {}

at::Tensor PythonScaler::scale(const at::Tensor& loss) {
  loss_ = loss.item<double>();
  return loss * scale_;
}

void PythonScaler::unscale(torch::optim::Optimizer& optimizer) {
  TORCH_CHECK(!unscaled_, "unscale_() has already been called on this optimizer since the last update().");
  const at::NoGradGuard no_grad;
  const at::Tensor inverse = scale_.to(torch::kDouble).reciprocal().to(torch::kFloat);
  for (const at::Tensor& parameter : optimizer.param_groups().front().params()) {
    if (!parameter.grad().defined()) continue;
    TORCH_CHECK_VALUE(options_.unscale_fp16_in_place || parameter.grad().scalar_type() != torch::kHalf,
                      "Attempting to unscale FP16 gradients.");
    at::Tensor found = torch::zeros_like(scale_);
    at::_amp_foreach_non_finite_check_and_unscale_({parameter.grad()}, found, inverse);
    if (!found_inf_.defined()) {
      found_inf_ = found;
    } else if (!options_.check_first_tensor_only) {
      found_inf_ = found_inf_.maximum(found);
    }
  }
  unscaled_ = true;
}

bool PythonScaler::step(torch::optim::Optimizer& optimizer) {
  if (!unscaled_) unscale(optimizer);
  TORCH_CHECK(found_inf_.defined(), "No inf checks were recorded for this optimizer.");
  const bool applied = found_inf_.item<float>() == 0;
  if (applied) optimizer.step();
  run_.record({.loss = std::exchange(loss_, {}), .scale = get_scale(), .applied = applied});
  return applied;
}

void PythonScaler::update() {
  const at::Tensor doubled = scale_ * 2;
  at::_amp_update_scale_(scale_, growth_tracker_, found_inf_, 2.0, 0.5, options_.growth_interval);
  const bool due_to_grow = found_inf_.item<float>() == 0 && growth_tracker_.item<int>() == 0;
  if (options_.unbounded_growth && due_to_grow) scale_ = doubled;
  scale_.clamp_min_(options_.min_scale);
  found_inf_.reset();
  unscaled_ = false;
}

bool PythonScaler::iterate(torch::optim::Optimizer& optimizer, const at::Tensor& loss) {
  optimizer.zero_grad();
  scale(loss).backward();
  const bool applied = step(optimizer);
  update();
  return applied;
}

}  // namespace ampguard::upstream
