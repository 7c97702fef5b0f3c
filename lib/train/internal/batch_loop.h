// Takes a run through its micro-batches and windows, and owns their state. epoch_loop.h takes it through epochs.
#pragma once

#include "ampguard/train/internal/fixed_options.h"
#include "ampguard/train/internal/micro_batch.h"
#include "ampguard/train/internal/pending.h"
#include "ampguard/train/internal/progress.h"
#include "ampguard/train/internal/reporter.h"
#include "ampguard/train/internal/swa.h"

namespace ampguard::internal {

class BatchLoop {
 public:
  // Collective. `begin_run` is called before anything is trained.
  BatchLoop(Setup& setup, Reporter& reporter, std::function<void()> begin_run);

  // `on_counted` is called once the batch belongs to the run, before any callback.
  BatchResult train_batch(const Batch& batch, const std::function<void()>& on_counted = nullptr);
  // It takes a turn with no batch, and is false if no rank has one.
  bool take_empty_turn(const std::function<void()>& on_counted = nullptr);
  std::optional<StepResult> finish_window();
  // It does the scheduler's step and on_step, if they are pending.
  void catch_up();
  void step_scheduler();
  // It queues a step of the scheduler, if that counts in `unit` and is not resting.
  void schedule(ScheduleBy unit);
  void check_next_loss() { micro_batches_.check_next_loss(); }
  // It says why the last window applied no step.
  const std::string& why_idle() const { return why_idle_; }

 private:
  Setup& setup_;
  ParallelPlan plan_ = setup_.parallel_plan();

 public:
  // Each of these is a part of the Trainer's checkpoint.
  Position position;
  Epoch epoch;
  PendingActions pending;
  SwaState averages{setup_.model, *setup_.adapter, setup_.device, setup_.options.swa};
  OpenAccumulator window{setup_};
  RunBuffers buffers{setup_.model, setup_.buffer_rules, setup_.options.ranks.get(),
                     [this] { return window.total_count; }};
  ReturnedDraws draws{setup_.device};

  Consensus consensus{plan_, [this] { return describe_run(setup_); }};
  std::unique_ptr<GradientSync> sync;

 private:
  using Clock = std::chrono::steady_clock;

  void begin_call(const char* call);
  std::optional<BatchResult> take_turn(const Batch* batch, const std::function<void()>& on_counted);
  void count(const MicroBatchResults& fates);
  void complain_about(const MicroBatchResults& fates, int64_t index, const std::vector<std::string>& anomalies) const;

  StepResult close_window();
  StepProgress progress_after(const GradientAccumulator& closing, bool applied);
  StepResult step_on(const GradientAccumulator& closing);
  StepResult retry(const GradientAccumulator& closing, const StepResult& overflow);
  void after_step(const StepResult& step);
  void note_idleness(const StepResult& step);

  Reporter& reporter_;
  std::function<void()> begin_run_;
  MicroBatches micro_batches_{setup_, *sync, consensus, buffers, draws};
  Transaction inspection_;                   // of the gradients that before_step is to see
  bool scheduler_has_stepped_here_ = false;  // but has thrown on another rank
  Batch no_rows_;                            // the last batch, emptied, for on_batch once this rank has no data left
  std::string why_idle_;
  std::string last_left_out_;
  std::optional<Clock::time_point> first_batch_began_;
  std::optional<Clock::time_point> window_began_;
};

}  // namespace ampguard::internal
