#include "ampguard/optim/internal/loss_scale.h"

#include <ATen/TensorOperators.h>

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/device_access.h"
#include "ampguard/core/internal/graph_capture.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/optim/step_result.h"
#include "kernels/decision.h"

namespace ampguard::internal {
namespace {

kernels::ScalePolicy make_policy(const GradScalerOptions& options) {
  constexpr double kSmallest = std::numeric_limits<float>::min();
  constexpr double kLargest = std::numeric_limits<float>::max();
  AMPGUARD_CHECK_OPTION(options.growth_factor >= 1 && options.growth_factor <= kLargest, "growth_factor",
                        options.growth_factor, "finite and at least 1");
  AMPGUARD_CHECK_OPTION(options.backoff_factor > 0 && options.backoff_factor < 1, "backoff_factor",
                        options.backoff_factor, "above 0 and below 1");
  check_at_least("growth_interval", options.growth_interval, 1);
  check_at_least("hysteresis", options.hysteresis, 1);
  check_at_least("max_overflows_at_floor", options.max_overflows_at_floor, 1);
  for (const auto& [name, value] :
       {std::pair("init_scale", options.init_scale), std::pair("min_scale", options.min_scale),
        std::pair("max_scale", options.max_scale)}) {
    AMPGUARD_CHECK_OPTION(value >= kSmallest && value <= kLargest, name, value, "a positive number that fits fp32");
  }
  if (!options.enabled) return {};
  if (!options.dynamic) {
    const auto fixed = static_cast<float>(options.init_scale);
    return {.min_scale = fixed, .max_scale = fixed};
  }
  AMPGUARD_CHECK_OPTION(
      options.init_scale >= options.min_scale && options.init_scale <= options.max_scale, "init_scale",
      options.init_scale,
      c10::str("between min_scale (", options.min_scale, ") and max_scale (", options.max_scale, ")"));
  return {.growth_factor = options.growth_factor,
          .backoff_factor = options.backoff_factor,
          .min_scale = static_cast<float>(options.min_scale),
          .max_scale = static_cast<float>(options.max_scale),
          .growth_interval = options.growth_interval,
          .hysteresis = options.hysteresis};
}

kernels::ScaleState for_kernels(const GradScalerState& state) {
  return {.scale = static_cast<float>(state.scale),
          .clean_streak = state.clean_streak,
          .overflow_streak = state.overflow_streak,
          .floor_streak = state.floor_streak};
}

GradScalerState from_kernels(const kernels::ScaleState& state) {
  return {.scale = state.scale,
          .clean_streak = state.clean_streak,
          .overflow_streak = state.overflow_streak,
          .floor_streak = state.floor_streak};
}

}  // namespace

LossScale::LossScale(at::Device device, const GradScalerOptions& options)
    : options_(options),
      inputs_{.device = resolve_device(device),
              .policy = make_policy(options),
              .max_overflows_at_floor = options.max_overflows_at_floor} {
  load_state({.scale = options.enabled ? options.init_scale : 1});
}

// A CUDA graph reads the scale at one address, so from the first capture on the scale stays there and is overwritten.
uint64_t LossScale::follow_capture() {
  const uint64_t capture = capture_on(device());
  if (capture != 0 && !inputs_.scale->is_graph_output()) inputs_.scale = inputs_.scale->as_graph_output();
  return capture;
}

void LossScale::move_to(const SharedDecision& next) {
  if (inputs_.scale && inputs_.scale->is_graph_output()) {
    inputs_.scale->take_next_from(*next);
  } else {
    inputs_.scale = next;
  }
}

at::Tensor LossScale::times(const at::Tensor& loss) {
  TORCH_CHECK_VALUE(loss.defined(),
                    "ampguard: scale() was given an undefined loss. With no loss, call neither "
                    "scale() nor backward(); step() then reports a skip.");
  ++losses_scaled_;
  follow_capture();
  return widened(loss) * inputs_.scale->next_scale().to(loss.device());
}

// The host's part of an iteration does not run again in a replay, so a graph has to hold the whole iteration or none of
// it.
const ScaleInputs& LossScale::step_inputs() {
  const uint64_t capture = follow_capture();
  TORCH_CHECK(!is_inside_an_iteration() || capture == capture_of_iteration_,
              "ampguard: an iteration's unscale(), step() and update() must be captured in one CUDA graph, or none of "
              "them. abandon() forgets the iteration.");
  return inputs_;
}

void LossScale::record(const SharedDecision& decision) {
  capture_of_iteration_ = capture_on(device());
  inputs_.pending = decision;
}

void LossScale::update() {
  if (const SharedDecision decision = step_inputs().pending) {
    move_to(decision);
    last_decision_ = decision;
  }
  abandon();
}

void LossScale::abandon() {
  inputs_.pending = before_own_update_ = nullptr;
  iteration_ = std::make_shared<char>();
}

void LossScale::step_and_update(const std::function<SharedDecision(const ScaleInputs&)>& step) {
  ScaleInputs now = step_inputs();
  if (is_inside_an_iteration()) {
    record(step(now));
    return;
  }
  if (has_updated_itself() && losses_scaled_ > 0 && losses_scaled_ == losses_at_own_update_ &&
      !now.scale->is_graph_output()) {
    now.pending = std::exchange(now.scale, before_own_update_);
  }
  record(step(now));
  update();
  before_own_update_ = now.scale;
  losses_at_own_update_ = losses_scaled_;
  throw_if_stalled();
}

void LossScale::throw_if_stalled() {
  if (!last_decision_ || capture_on(device()) != 0) return;
  const int64_t limit = options_.max_overflows_at_floor;
  if (device().is_cpu() || (++updates_ % limit == 0 && !floor_streak_))
    floor_streak_.emplace(last_decision_->next_floor_streak());
  if (!floor_streak_ || !floor_streak_->has_arrived()) return;
  // A program that reads its results has been told at the limit, and gets one more step to mend the run.
  const int64_t streak = *floor_streak_->wait().const_data_ptr<int64_t>();
  floor_streak_.reset();
  if (streak > limit) StepResult(last_decision_).throw_if_stalled();
}

GradScalerState LossScale::state() const {
  refuse_capture(device(), "reading the scale", "Read it after a replay.");
  return from_kernels(inputs_.scale->read().next);
}

void LossScale::load_state(const GradScalerState& state) {
  TORCH_CHECK(!is_inside_an_iteration(), "ampguard: load_state() in the middle of an iteration; call update() first");
  const kernels::ScalePolicy& policy = inputs_.policy;
  const auto scale = static_cast<float>(state.scale);
  AMPGUARD_CHECK_OPTION(scale >= policy.min_scale && scale <= policy.max_scale, "the loaded scale", state.scale,
                        c10::str("between ", policy.min_scale, " and ", policy.max_scale));
  check_at_least("clean_streak", state.clean_streak, 0);
  check_at_least("overflow_streak", state.overflow_streak, 0);
  check_at_least("floor_streak", state.floor_streak, 0);
  move_to(std::make_shared<const DeviceDecision>(device(), kernels::Decision{.next = for_kernels(state)}));
  last_decision_ = nullptr;
  abandon();
}

void LossScale::back_off_from(const GradScalerState& state) {
  load_state(from_kernels(kernels::next_scale(for_kernels(state), inputs_.policy, kernels::SkipCause::kOverflow)));
}

}  // namespace ampguard::internal
