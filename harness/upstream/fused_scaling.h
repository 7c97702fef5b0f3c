// This header models Python's GradScaler with an optimizer that has fused=True. The scaler only looks for an overflow,
// and calls the step either way. The step's kernel unscales, and does nothing after an overflow.
#pragma once

#include <torch/types.h>

#include <functional>

#include "harness/run.h"

namespace ampguard::upstream {

class FusedScaling {
 public:
  using Step = std::function<void(const at::Tensor& scale, const at::Tensor& found_inf)>;

  explicit FusedScaling(harness::Run& run)
      : run_(run), scale_(run.tensor({65536}).squeeze()), growth_tracker_(at::zeros_like(scale_, at::kInt)) {}

  // This method runs one iteration of the usual loop, for one weight.
  void iterate(const at::Tensor& weight, const at::Tensor& loss, const Step& step) {
    weight.mutable_grad().reset();
    (loss * scale_).backward();
    const at::NoGradGuard no_grad;
    at::Tensor found_inf = at::zeros_like(scale_);
    at::_amp_foreach_non_finite_check_and_unscale_({weight.grad()}, found_inf, at::ones_like(scale_));
    step(scale_, found_inf);
    run_.record({.loss = loss.item<double>(), .scale = scale_.item<double>(), .applied = found_inf.item<float>() == 0});
    at::_amp_update_scale_(scale_, growth_tracker_, found_inf, 2.0, 0.5, 2000);
  }

 private:
  harness::Run& run_;
  at::Tensor scale_;
  at::Tensor growth_tracker_;
};

}  // namespace ampguard::upstream
