// What a run still has to do, in order. An exception, a stop or a save may come before any of it, and the run goes on
// from the front of this queue.
#pragma once

#include <deque>

#include "ampguard/core/internal/state.h"
#include "ampguard/train/trainer.h"

namespace ampguard::internal {

// Any call that trains does the first two, and fit() does the others.
enum class Action : uint8_t {
  kStepScheduler,
  kTellOfStep,
  kSaveBest,
  kTellOfValidation,
  kValidateEpoch,
  kScheduleEpoch,
  kAverage,
  kEndEpoch,
  kSave
};

struct PendingActions final : Part {
  bool is_next(Action action) const { return !queue.empty() && queue.front() == action; }
  // It takes `action` off the queue if it is next, and says whether it was.
  bool take(Action action);
  // They come before all that is there.
  void add_first(std::initializer_list<Action> actions) { queue.insert(queue.begin(), actions); }

  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

  std::deque<Action> queue;
  // These are what the two callbacks have yet to be told of.
  std::optional<StepResult> step;
  std::optional<ValidationResult> validation;
};

}  // namespace ampguard::internal
