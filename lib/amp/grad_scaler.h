// A GradScaler scales the loss so that fp16 gradients do not vanish, and skips the steps in which they overflow.
//
//   ampguard::GradScaler scaler(device);
//   scaler.scale(loss).backward();  // the gradients are now in true units, to read, clip or change
//   ampguard::StepResult step = scaler.step(optimizer);
//   scaler.update();                // once, after every optimizer has stepped
//
// The scaler takes any torch::optim optimizer whose step needs no closure. With ampguard's own, a step is fused, none
// of these calls waits for the device, and they can be captured in a CUDA graph, as docs/library/cuda_graphs.md
// describes. A call that cannot come out right is refused.
#pragma once

#include <memory>

#include "ampguard/core/types.h"
#include "ampguard/optim/scale_options.h"
#include "ampguard/optim/step_result.h"

namespace torch::optim {
class Optimizer;
}

namespace ampguard {

class GradScaler;

namespace internal {
class LossScale;
LossScale& loss_scale_of(const GradScaler& scaler);
}  // namespace internal

class GradScaler {
 public:
  explicit GradScaler(at::Device device, const GradScalerOptions& options = {});
  // Makes a view of a Trainer's scale. That Trainer does the unscaling.
  explicit GradScaler(std::shared_ptr<internal::LossScale> scale);
  ~GradScaler();
  GradScaler(GradScaler&&) noexcept;
  GradScaler& operator=(GradScaler&&) noexcept;

  // Returns `loss` times the scale, in fp32 or wider. A backward() through the result divides by the scale as it ends,
  // and leaves fp32 gradients even for narrow weights.
  at::Tensor scale(const at::Tensor& loss) const;
  // Unscales what autograd::grad() gives for a scaled loss. The results are fp32 or wider, and keep their graph.
  Tensors unscaled(const Tensors& gradients) const;

  // If the gradients are a sum over `count` samples or micro-batches, say so here or in step(), and they become the
  // mean. With no count, unscale() changes nothing and need not be called.
  void unscale(torch::optim::Optimizer& optimizer, double count = 1);

  StepResult step(torch::optim::Optimizer& optimizer, double count = 1);

  // Ends the iteration and moves the scale. After that it throws StalledError if training has stalled.
  void update();

  // Forgets the current iteration without moving the scale, as after an exception. Clear the gradients too.
  void abandon();

  // get_scale() and state() wait for the device.
  double get_scale() const;
  GradScalerState state() const;

  // Call this only between iterations.
  void load_state(const GradScalerState& state);

  const GradScalerOptions& options() const;

 private:
  friend internal::LossScale& internal::loss_scale_of(const GradScaler& scaler);
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace ampguard
