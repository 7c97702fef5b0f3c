// ScaledBackward scales a GradScaler's losses, and unscales each backward pass that goes through one of them, so that
// no leaf's gradient ever carries the scale.
#pragma once

#include "ampguard/optim/internal/unscaler.h"

namespace ampguard::internal {

class ScaledBackward : public std::enable_shared_from_this<ScaledBackward> {
 public:
  // `before_each` runs before each backward pass, and may refuse it by throwing.
  ScaledBackward(const std::shared_ptr<LossScale>& scale, std::function<void()> before_each)
      : scale_(scale), unscaler_(std::make_shared<Unscaler>(scale)), before_each_(std::move(before_each)) {}

  at::Tensor scale(const at::Tensor& loss);
  // Records that the program has unscaled what autograd::grad() gave it.
  void forget_scaled_copies();
  // Returns whether this iteration has scaled a tensor that has no graph, which may be a gradient.
  bool has_scaled_a_constant() const { return !constant_was_scaled_in_.expired(); }

 private:
  struct ScaledLoss;

  // Returns the losses in the current pass that have the scale of `first`, or none if an earlier call has claimed them.
  std::vector<std::shared_ptr<ScaledLoss>> claim_losses(const std::shared_ptr<ScaledLoss>& first);
  void begin_pass(const std::shared_ptr<ScaledLoss>& first);

  std::shared_ptr<LossScale> scale_;
  std::shared_ptr<Unscaler> unscaler_;
  std::function<void()> before_each_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<ScaledLoss>> losses_;
  std::shared_ptr<void> scaled_copies_ = std::make_shared<char>();
  // This is an iteration in which the scale has reached the program, as it does for a gradient penalty.
  std::weak_ptr<void> scale_was_used_in_;
  std::weak_ptr<void> constant_was_scaled_in_;
};

}  // namespace ampguard::internal
