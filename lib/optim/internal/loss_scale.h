// A LossScale lives on the device, and the decisions of steps move it. A GradScaler and a Trainer each have one.
//
//   scale.times(loss).backward();
//   scale.record(adapter.step(scale.step_inputs()));
//   scale.update();
#pragma once

#include <atomic>

#include "ampguard/core/internal/device_access.h"
#include "ampguard/optim/internal/transaction.h"
#include "ampguard/optim/scale_options.h"

namespace ampguard::internal {

class LossScale {
 public:
  // The constructor throws for options that are out of range.
  LossScale(at::Device device, const GradScalerOptions& options);

  const GradScalerOptions& options() const { return options_; }
  at::Device device() const { return inputs_.device; }
  bool is_always_one() const { return inputs_.policy.min_scale == 1 && inputs_.policy.max_scale == 1; }

  // Returns the decision whose next scale is the one in force.
  const SharedDecision& current() const { return inputs_.scale; }
  // Returns `loss` times the scale, in fp32 or wider.
  at::Tensor times(const at::Tensor& loss);
  int64_t losses_scaled() const { return losses_scaled_; }

  // Returns the inputs for a step of this iteration, on gradients that carry the scale.
  const ScaleInputs& step_inputs();
  void record(const SharedDecision& decision);
  bool is_inside_an_iteration() const { return inputs_.pending != nullptr; }
  // The result expires when the iteration ends.
  std::weak_ptr<void> iteration() const { return iteration_; }
  // Ends the iteration, and moves the scale by the decisions that were recorded.
  void update();
  void abandon();

  // An optimizer that steps by itself calls this, because no update() may follow. The scale moves at once, but only
  // once for all the steps that follow one backward pass.
  void step_and_update(const std::function<SharedDecision(const ScaleInputs&)>& step);
  bool has_updated_itself() const { return before_own_update_ != nullptr; }

  // This check serves a loop that does not read its results. It waits only to confirm a stall, so on a GPU it throws
  // late.
  void throw_if_stalled();

  // state() and can_back_off() wait for the device.
  GradScalerState state() const;
  bool can_back_off() const { return state().scale > inputs_.policy.min_scale; }

  // Call these only between iterations. back_off_from() goes on as though the iteration that began at `state` had
  // overflowed.
  void load_state(const GradScalerState& state);
  void back_off_from(const GradScalerState& state);

 private:
  uint64_t follow_capture();
  void move_to(const SharedDecision& next);

  GradScalerOptions options_;
  ScaleInputs inputs_;
  std::shared_ptr<void> iteration_;
  uint64_t capture_of_iteration_ = 0;
  std::atomic<int64_t> losses_scaled_ = 0;
  SharedDecision before_own_update_;
  int64_t losses_at_own_update_ = 0;
  SharedDecision last_decision_;
  int64_t updates_ = 0;
  std::optional<HostCopy> floor_streak_;
};

}  // namespace ampguard::internal
