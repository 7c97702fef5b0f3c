// What became of one optimizer step.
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

namespace internal {
class DeviceDecision;
}

// Training has stopped making progress. Nothing is damaged: every step in the streak was skipped whole.
class StalledError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

enum class StepOutcome {
  kApplied,
  kOverflow,    // a gradient was inf or NaN, or its square would be; nothing changed but the scale
  kNoGradient,  // nothing changed at all
};

// What a Trainer knows of one of its steps.
struct StepProgress {
  int64_t number = 0;                         // applied steps in all, with this one if it was applied
  std::optional<double> loss = std::nullopt;  // the mean over the window's used batches on all ranks, by count
  double rate = 0;                            // the first of `rates`
  std::vector<double> rates = {};             // each group's learning rate in this step
  double seconds = 0;                         // from the window's first batch to the end of the step
  double elapsed_seconds = 0;                 // from the Trainer's first batch in this process
};

class StepResult {
 public:
  explicit StepResult(std::shared_ptr<const internal::DeviceDecision> decision);
  StepResult(const StepResult& step, StepProgress progress);

  // These three throw StalledError if stalled(). Nothing else here does that.
  StepOutcome outcome() const;
  bool applied() const;
  void throw_if_stalled() const;

  // Whether too many steps in a row have been skipped for a cause that no lower scale was left to answer.
  bool stalled() const;

  // The 2-norm of all gradients, unscaled and before clipping.
  double grad_norm() const;
  // The loss scale of this step's iteration.
  double scale() const;
  int64_t non_finite_elements() const;
  // Empty unless the step overflowed.
  std::string first_non_finite_parameter() const;

  // Only of a step that a Trainer took.
  const StepProgress& progress() const;

  friend std::ostream& operator<<(std::ostream& out, const StepResult& step);

 private:
  std::shared_ptr<const internal::DeviceDecision> decision_;
  std::optional<StepProgress> progress_;
};

}  // namespace ampguard
