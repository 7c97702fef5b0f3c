// The queue of what a Trainer still has to do after a step, a validation or an epoch. An exception, a stop or a save
// may come between any two actions, and training then goes on from the front of this queue.
#pragma once

#include <deque>

#include "ampguard/core/internal/state.h"
#include "ampguard/train/trainer.h"

namespace ampguard::internal {

// Any call that trains runs the first two actions, and only fit() runs the others.
enum class Action : uint8_t {
  kStepScheduler,
  kOnStep,
  kSaveBest,
  kOnValidation,
  kValidateEpoch,
  kScheduleEpoch,
  kAverage,
  kEndEpoch,
  kSave
};

struct PendingActions final : Part {
  bool is_next(Action action) const { return !queue.empty() && queue.front() == action; }
  // Removes `action` if it is next, and returns whether it was.
  bool pop_if_next(Action action);
  void push_front(Action action) { queue.push_front(action); }

  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

  std::deque<Action> queue;
  // on_step and on_validation have yet to be called with these results.
  std::optional<StepResult> step;
  std::optional<ValidationResult> validation;
};

}  // namespace ampguard::internal
