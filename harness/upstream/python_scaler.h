// The logic of Python's GradScaler for one optimizer, on the ATen operators that it uses itself.
#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>

#include "harness/run.h"

namespace ampguard::upstream {

struct PythonScalerOptions {
  double init_scale = 65536;
  int64_t growth_interval = 2000;
  // The two halves of fairscale's fix for fp16 gradients.
  bool unscale_fp16_in_place = false;
  bool check_first_tensor_only = false;
  double min_scale = 0;           // DeepSpeed's floor
  bool unbounded_growth = false;  // the rule before PyTorch 2.1
};

class PythonScaler {
 public:
  explicit PythonScaler(harness::Run& run, const PythonScalerOptions& options = {});

  at::Tensor scale(const at::Tensor& loss);
  void unscale(torch::optim::Optimizer& optimizer);
  // Records the step in the run, and returns whether it was applied.
  bool step(torch::optim::Optimizer& optimizer);
  void update();
  // One iteration of the usual loop: zero_grad, scaled backward, step and update.
  bool iterate(torch::optim::Optimizer& optimizer, const at::Tensor& loss);
  double get_scale() const { return scale_.item<double>(); }

 private:
  harness::Run& run_;
  PythonScalerOptions options_;
  at::Tensor scale_;
  at::Tensor growth_tracker_;
  at::Tensor found_inf_;  // undefined until a gradient has been checked
  bool unscaled_ = false;
  std::optional<double> loss_;
};

}  // namespace ampguard::upstream
