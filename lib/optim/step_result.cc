#include "ampguard/optim/step_result.h"

#include <cmath>
#include <limits>
#include <ostream>
#include <utility>

#include "ampguard/optim/internal/device_decision.h"
#include "kernels/ieee.h"

namespace ampguard {

const internal::DeviceDecision& internal::decision_of(const StepResult& step) { return *step.decision_; }

StepResult::StepResult(std::shared_ptr<const internal::DeviceDecision> decision) : decision_(std::move(decision)) {}

StepResult::StepResult(const StepResult& step, StepProgress progress)
    : decision_(step.decision_), progress_(std::move(progress)) {}

const StepProgress& StepResult::progress() const {
  TORCH_CHECK(progress_, "ampguard: only a step that a Trainer took has a progress()");
  return *progress_;
}

bool StepResult::stalled() const {
  const kernels::Decision decision = decision_->read();
  return decision.outcome == kernels::Outcome::kOverflow &&
         decision.next.floor_streak >= decision_->max_overflows_at_floor();
}

void StepResult::throw_if_stalled() const {
  if (!stalled()) return;
  const kernels::Decision decision = decision_->read();
  const std::string last = c10::str(", the last in '", first_non_finite_parameter(), "'. ");
  const std::string cause =
      decision.non_finite_loss != 0
          ? last +
                "Its loss was not finite either, which does not move the loss scale: look at the data, and for an "
                "overflow in the forward pass."
          : c10::str(
                " with the loss scale at its floor of ", decision.scale, last,
                "If they are too large for fp16 even at that scale, use bf16, or a dynamic scale with a lower "
                "min_scale. Otherwise the backward pass makes an inf or a NaN of its own, which a Diagnoser finds.");
  throw StalledError(c10::str("ampguard: ", decision.next.floor_streak, " steps in a row had non-finite gradients",
                              cause, " None of those steps was applied."));
}

StepOutcome StepResult::outcome() const {
  throw_if_stalled();
  const kernels::Decision decision = decision_->read();
  if (decision.outcome == kernels::Outcome::kApplied) return StepOutcome::kApplied;
  if (decision.outcome == kernels::Outcome::kSpike) return StepOutcome::kSpike;
  return decision.outcome == kernels::Outcome::kOverflow ? StepOutcome::kOverflow : StepOutcome::kNoGradient;
}

bool StepResult::applied() const { return outcome() == StepOutcome::kApplied; }

double StepResult::grad_norm() const { return decision_->read().norm; }

double StepResult::scale() const { return decision_->read().scale; }

int64_t StepResult::non_finite_elements() const { return decision_->read().non_finite; }

std::string StepResult::first_non_finite_parameter() const {
  const int32_t index = decision_->read().first_non_finite;
  return index < 0 ? "" : decision_->names()->at(index);
}

std::ostream& operator<<(std::ostream& out, const StepResult& step) {
  const kernels::Outcome outcome = step.decision_->read().outcome;
  if (outcome == kernels::Outcome::kApplied) return out << "applied, gradient norm " << step.grad_norm();
  if (outcome == kernels::Outcome::kNoGradient) return out << "skipped: no parameter has a gradient";
  if (outcome == kernels::Outcome::kSpike) {
    const kernels::Decision decision = step.decision_->read();
    if (decision.norm > decision.norm_limit)
      return out << "skipped: a spike, with a gradient norm of " << decision.norm << " above " << decision.norm_limit;
    return out << "skipped: a spike, with a loss above " << decision.loss_limit;
  }
  if (is_finite(step.grad_norm()) && step.grad_norm() > std::sqrt(std::numeric_limits<float>::max())) {
    return out << "skipped: the gradient of '" << step.first_non_finite_parameter()
               << "' is too large to square in fp32";
  }
  return out << "skipped: " << step.non_finite_elements() << " non-finite gradient elements at scale " << step.scale()
             << ", the first in '" << step.first_non_finite_parameter() << "'";
}

}  // namespace ampguard
