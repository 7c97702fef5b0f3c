// Keeps a Trainer's latest window for the Diagnoser, and with record_failures_to writes each failed one to a file. All
// ranks call each method together, and no method throws for a failure of its own.
#pragma once

#include "ampguard/diagnose/internal/window_keeper.h"
#include "ampguard/train/internal/buffer_tracker.h"
#include "ampguard/train/internal/progress.h"
#include "ampguard/train/internal/reporter.h"

namespace ampguard::internal {

class FailureWatch {
 public:
  FailureWatch(TrainerContext& context, Reporter& reporter, const TrainingProgress& progress, BufferTracker& buffers);

  WindowKeeper& keeper() { return keeper_; }
  void begin_window();
  // A load has put the run at another window, of which `has_begun` says whether it has batches already.
  void forget_window(bool has_begun);

  // The weights have to be those of the window still.
  void on_failure(FailureKind kind, const std::string& message);
  // The latest loss of a rank has used the loss scale and was not finite, which may be a routine overflow.
  void on_loss_with_a_scale(bool is_this_ranks, const std::string& message);
  // Returns the step's failure. There is none for a routine overflow, or for one that only a replay could have judged.
  std::optional<FailureKind> after_step(const StepResult& step);

  // The result is null unless the latest window has failed or overflowed.
  const std::shared_ptr<const RecordedWindow>& failed() const { return failed_; }

 private:
  RecordedWindow copy_of_window() const;
  void replay_on_each_rank(const std::function<void()>& replay);
  bool overflow_is_routine(const RecordedWindow& window);
  void record(const RecordedWindow& window, const std::string& message);
  void write(const RecordedWindow& window, RecordedFailure& failure);
  std::vector<RecordedBatch> batches_of_all_ranks(const std::vector<RecordedBatch>& own);
  ReplaySubject subject() const { return {.model = context_.model, .loss = context_.loss_function, .is_alone = true}; }

  TrainerContext& context_;
  Reporter& reporter_;
  const TrainingProgress& progress_;
  BufferTracker& buffers_;
  WindowKeeper keeper_;
  std::shared_ptr<const RecordedWindow> failed_;
  std::set<FailureKind> recorded_;  // A window is recorded once for each way in which it fails.
};

}  // namespace ampguard::internal
