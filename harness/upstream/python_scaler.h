// This class has the logic of Python's GradScaler for one optimizer, and uses the same ATen operators.
#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>

#include "harness/run.h"

namespace ampguard::upstream {

struct PythonScalerOptions {
  double init_scale = 65536;
  int64_t growth_interval = 2000;
  // These two flags are the halves of fairscale's fix for fp16 gradients.
  bool unscale_fp16_in_place = false;
  bool check_first_tensor_only = false;
  double min_scale = 0;           // DeepSpeed has such a floor.
  bool unbounded_growth = false;  // PyTorch had no upper bound before 2.1.
};

class PythonScaler {
 public:
  explicit PythonScaler(harness::Run& run, const PythonScalerOptions& options = {});

  at::Tensor scale(const at::Tensor& loss);
  void unscale(torch::optim::Optimizer& optimizer);
  // step() records the step in the Run, and returns whether it was applied.
  bool step(torch::optim::Optimizer& optimizer);
  void update();
  // iterate() runs one iteration of the usual loop: zero_grad, scaled backward, step and update.
  bool iterate(torch::optim::Optimizer& optimizer, const at::Tensor& loss);
  double get_scale() const { return scale_.item<double>(); }

 private:
  harness::Run& run_;
  PythonScalerOptions options_;
  at::Tensor scale_;
  at::Tensor growth_tracker_;
  at::Tensor found_inf_;  // This tensor is undefined until a gradient has been checked.
  bool unscaled_ = false;
  std::optional<double> loss_;
};

}  // namespace ampguard::upstream
