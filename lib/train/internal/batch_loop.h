// Takes training through its micro-batches and steps, and owns their state. epoch_loop.h takes it through epochs.
#pragma once

#include "ampguard/train/internal/failure_watch.h"
#include "ampguard/train/internal/micro_batch.h"
#include "ampguard/train/internal/pending.h"
#include "ampguard/train/internal/progress.h"
#include "ampguard/train/internal/reporter.h"
#include "ampguard/train/internal/spike_history.h"
#include "ampguard/train/internal/swa.h"

namespace ampguard::internal {

// All ranks construct a BatchLoop and call its methods together.
class BatchLoop {
 public:
  // `begin_training` is called before anything is trained.
  BatchLoop(TrainerContext& trainer, Reporter& shown_by, std::function<void()> begin_training);

  // `on_counted` is called as soon as the batch counts as done, before any callback.
  BatchResult train_batch(const Batch& batch, const std::function<void()>& on_counted = nullptr);
  // Takes part in the other ranks' next micro-batch, and returns false if no rank has one.
  bool train_without_batch(const std::function<void()>& on_counted = nullptr);
  std::optional<StepResult> finish_window();
  // Steps the scheduler and calls on_step, if they are pending.
  void run_pending();
  void step_scheduler_if_pending();
  // Queues a step of the scheduler, if that counts in `unit` and SWA has not taken over the rates.
  void queue_scheduler_step(ScheduleBy unit);
  void check_next_loss() { micro_batches_.check_next_loss(); }
  // Records the latest window as a stall, and throws StalledError. All ranks have to come to this together.
  [[noreturn]] void stall(const std::string& message);
  // The sentence says why the last window applied no step.
  const std::string& why_idle() const { return why_idle_; }

  TrainerContext& context;
  Reporter& reporter;

  // Each member of this group is a part of the Trainer's checkpoint.
  TrainingProgress progress;
  EpochProgress epoch;
  PendingActions pending;
  SwaState swa{context};
  GradientAccumulator window;
  BufferTracker buffers{context, window};
  RandomRollback rollback{context.device};
  SpikeHistory spikes{context};

  FailureWatch failures{context, reporter, progress, buffers};
  RankConsistency consistency{context};
  GradientSync sync{context};  // This is built after `consistency`, which makes the ranks' weights equal.

 private:
  using Clock = std::chrono::steady_clock;

  void begin_call(const char* call);
  std::optional<BatchResult> iterate(const Batch* batch, const std::function<void()>& on_counted);
  MicroBatchRunner::Outcome run_micro_batch(const Batch* batch, bool ranks_share_a_seed);
  void note_failed_batch(const MicroBatchResults& results);
  void count(const MicroBatchResults& results);
  void report_bad_batches(const MicroBatchResults& results, int64_t index, const std::vector<std::string>& anomalies);

  StepResult close_window();
  StepResult step_and_tidy_up();
  StepProgress progress_after(const GradientAccumulator& closing, bool applied);
  StepResult step_on(const GradientAccumulator& closing, double mean_loss);
  void run_before_step(const Tensors& holders, double total_count);
  StepResult retry(const GradientAccumulator& closing, const StepResult& overflow);
  void after_step(const StepResult& step);
  void track_idle_windows(const StepResult& step);

  std::function<void()> begin_training_;
  MicroBatchRunner micro_batches_{context, sync, consistency, buffers, rollback, failures.keeper()};
  Transaction inspection_;  // This checks the gradients that before_step is about to see.
  // This is set while the scheduler has stepped on this rank but has thrown on another.
  bool scheduler_stepped_locally_ = false;
  Batch no_rows_;  // Once this rank has no data left, on_batch gets its last batch without the rows.
  std::string why_idle_;
  std::string last_left_out_;
  std::optional<Clock::time_point> first_batch_began_;
  std::optional<Clock::time_point> window_began_;
};

}  // namespace ampguard::internal
