// A loss scale, which lives on the device and moves by the decisions of steps. A GradScaler and a Trainer each have
// one.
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
  // Throws for options that are out of range.
  LossScale(at::Device device, const GradScalerOptions& options);

  const GradScalerOptions& options() const { return options_; }
  at::Device device() const { return scaling_.device; }
  bool is_always_one() const { return scaling_.policy.min_scale == 1 && scaling_.policy.max_scale == 1; }

  // Its next scale is the one that holds now.
  const SharedDecision& current() const { return scaling_.scale; }
  // `loss` times the scale, in fp32 or wider.
  at::Tensor times(const at::Tensor& loss);
  int64_t losses_scaled() const { return losses_scaled_; }

  // For a step of this iteration, on gradients that carry the scale.
  const ScaleInputs& step_inputs();
  void record(const SharedDecision& decision);
  bool is_inside_an_iteration() const { return scaling_.pending != nullptr; }
  // It expires when the iteration ends.
  std::weak_ptr<void> iteration() const { return iteration_; }
  // Ends the iteration, and moves the scale by the decisions that were noted.
  void update();
  void abandon();

  // For an optimizer that steps by itself, and so may never be followed by an update(). It moves the scale at once, but
  // only once for all the steps that follow one backward pass.
  void step_and_update(const std::function<SharedDecision(const ScaleInputs&)>& step);
  bool has_updated_itself() const { return before_own_update_ != nullptr; }

  // For a loop that need not read its results. It waits only to confirm a stall, so on a GPU it throws late.
  void throw_if_stalled();

  // These wait for the device.
  GradScalerState state() const;
  bool can_back_off() const { return state().scale > scaling_.policy.min_scale; }

  // These two are for between iterations. The second goes on as though the one that began at `state` had overflowed.
  void load_state(const GradScalerState& state);
  void back_off_from(const GradScalerState& state);

 private:
  uint64_t follow_capture();
  void move_to(const SharedDecision& next);

  GradScalerOptions options_;
  ScaleInputs scaling_;
  std::shared_ptr<void> iteration_;
  uint64_t iterations_capture_ = 0;
  std::atomic<int64_t> losses_scaled_ = 0;
  SharedDecision before_own_update_;
  int64_t losses_at_own_update_ = 0;
  SharedDecision last_decision_;
  int64_t updates_ = 0;
  std::optional<HostCopy> floor_streak_;
};

}  // namespace ampguard::internal
