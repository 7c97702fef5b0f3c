// A StepResult says what became of one optimizer step.
//
//   ampguard::StepResult step = scaler.step(optimizer);
//   if (!step.applied()) std::cerr << step << '\n';
//
// The decision stays on the device until a method here asks for it; the first such call waits for the step. The result
// of a step that was captured in a CUDA graph is that of the latest replay, and each call waits.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace ampguard {

class StepResult;

namespace internal {
class DeviceDecision;
const DeviceDecision& decision_of(const StepResult& step);
}  // namespace internal

// This error says that training has stopped making progress. Nothing is damaged, because every step in the streak was
// skipped whole.
class StalledError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

enum class StepOutcome {
  kApplied,
  kOverflow,    // A gradient was inf or NaN, or its square would be. Only the scale changed.
  kNoGradient,  // No parameter had a gradient, and nothing changed.
  kSpike,       // The loss or the norm was far above the recent ones, and nothing changed.
};

// A Trainer adds these facts to the result of each of its steps.
struct StepProgress {
  int64_t number = 0;  // This counts all applied steps, with this one if it was applied.
  // The loss is the mean over the window's used batches on all ranks, weighted by their counts.
  std::optional<double> loss = std::nullopt;
  double rate = 0;                 // This is the first of `rates`.
  std::vector<double> rates = {};  // Each group had this learning rate in the step.
  double seconds = 0;              // This time runs from the window's first batch to the step's end.
  double elapsed_seconds = 0;      // This time runs from the Trainer's first batch in this process.
};

class StepResult {
 public:
  explicit StepResult(std::shared_ptr<const internal::DeviceDecision> decision);
  StepResult(const StepResult& step, StepProgress progress);

  // Only outcome(), applied() and throw_if_stalled() throw StalledError if stalled() is true.
  StepOutcome outcome() const;
  bool applied() const;
  void throw_if_stalled() const;

  // Returns whether too many steps in a row have been skipped for a cause that no lower scale was left to answer.
  bool stalled() const;

  // Returns the 2-norm of all gradients, unscaled and before clipping.
  double grad_norm() const;
  // Returns the loss scale of this step's iteration.
  double scale() const;
  int64_t non_finite_elements() const;
  // The name is empty unless the step overflowed.
  std::string first_non_finite_parameter() const;

  // Only a step that a Trainer took has a progress. For any other step the call throws.
  const StepProgress& progress() const;

  friend std::ostream& operator<<(std::ostream& out, const StepResult& step);

 private:
  friend const internal::DeviceDecision& internal::decision_of(const StepResult& step);
  std::shared_ptr<const internal::DeviceDecision> decision_;
  std::optional<StepProgress> progress_;
};

}  // namespace ampguard
