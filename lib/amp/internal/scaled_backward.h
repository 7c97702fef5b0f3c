// Scales a GradScaler's losses, and unscales each backward pass that goes through one, so that no gradient ever carries
// the scale.
#pragma once

#include "ampguard/optim/internal/unscaler.h"

namespace ampguard::internal {

class ScaledBackward : public std::enable_shared_from_this<ScaledBackward> {
 public:
  // `before_each` may refuse a pass.
  ScaledBackward(const std::shared_ptr<LossScale>& scale, std::function<void()> before_each)
      : scale_(scale), unscaler_(std::make_shared<Unscaler>(scale)), before_each_(std::move(before_each)) {}

  at::Tensor scale(const at::Tensor& loss);
  // The program has unscaled what autograd::grad() gave it.
  void forget_scaled_copies();
  // Whether this iteration has scaled a tensor that has no graph, which may be a gradient.
  bool has_scaled_a_constant() const { return !constant_was_scaled_in_.expired(); }

 private:
  struct ScaledLoss;

  // Those of the same scale as `first` that are in the pass under way, or none if that pass has already begun.
  std::vector<std::shared_ptr<ScaledLoss>> claim_losses(const std::shared_ptr<ScaledLoss>& first);
  void begin_pass(const std::shared_ptr<ScaledLoss>& first);

  std::shared_ptr<LossScale> scale_;
  std::shared_ptr<Unscaler> unscaler_;
  std::function<void()> before_each_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<ScaledLoss>> losses_;
  std::shared_ptr<void> scaled_copies_ = std::make_shared<char>();
  // An iteration in which the scale has reached the program, as it does for a gradient penalty.
  std::weak_ptr<void> scale_was_used_in_;
  std::weak_ptr<void> constant_was_scaled_in_;
};

}  // namespace ampguard::internal
