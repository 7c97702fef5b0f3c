// Scales the loss so that fp16 gradients neither vanish nor overflow, and skips the steps in which they do.
//
//   ampguard::GradScaler scaler(device);
//   scaler.scale(loss).backward();
//   scaler.unscale(optimizer);  // optional, to look at the gradients or change them
//   ampguard::StepResult step = scaler.step(optimizer);
//   scaler.update();            // once, after every optimizer has stepped
//
// It takes any torch::optim optimizer whose step needs no closure. With ampguard's own, a step is fused and none
// of these calls waits for the device. A gradient remembers the scale that it was made with, and is divided by that
// one once, whichever optimizers share it and wherever update() falls. A call that cannot come out right is refused.
// With our optimizers the calls can be captured in a CUDA graph, as docs/cuda_graphs.md describes.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <limits>
#include <memory>

#include "ampguard/step/step_result.h"

namespace torch::optim {
class Optimizer;
}

namespace ampguard {

namespace internal {
struct ScalerAccess;
}

struct GradScalerOptions {
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  int64_t growth_interval = 2000;  // applied steps in a row before the scale grows
  int64_t hysteresis = 1;          // overflows in a row before it backs off
  double min_scale = 1;
  double max_scale = std::numeric_limits<float>::max();
  int64_t max_overflows_at_floor = 50;  // in a row, before StalledError
  bool dynamic = true;                  // false keeps the scale at init_scale
  bool enabled = true;                  // false keeps it at 1; steps are still checked and skipped
};

// All that a scaler remembers from one iteration to the next.
struct GradScalerState {
  double scale = 1;
  int64_t clean_streak = 0;
  int64_t overflow_streak = 0;
  int64_t floor_streak = 0;

  bool operator==(const GradScalerState&) const = default;
};

class GradScaler {
 public:
  explicit GradScaler(at::Device device, const GradScalerOptions& options = {});
  ~GradScaler();
  GradScaler(GradScaler&&) noexcept;
  GradScaler& operator=(GradScaler&&) noexcept;

  // `loss` times the scale, in fp32 or wider.
  at::Tensor scale(const at::Tensor& loss) const;

  // Divides the gradients by the scale. Narrow ones are replaced by fp32 ones, which keep what scaling saved.
  // If they are a sum over `count` samples or micro-batches, say so here or in step(), and they become the mean.
  void unscale(torch::optim::Optimizer& optimizer, double count = 1);

  StepResult step(torch::optim::Optimizer& optimizer, double count = 1);

  void update();

  // Forgets the current iteration without moving the scale, as after an exception. Clear the gradients too.
  void abandon();

  // These two wait for the device.
  double get_scale() const;
  GradScalerState state() const;

  // Between iterations only.
  void load_state(const GradScalerState& state);

  const GradScalerOptions& options() const;

 private:
  friend struct internal::ScalerAccess;
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace ampguard
