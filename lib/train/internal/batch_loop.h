// Takes a run through its micro-batches and windows. epoch_loop.h takes it through epochs.
#pragma once

#include "ampguard/train/internal/micro_batch.h"

namespace ampguard::internal {

class BatchLoop {
 public:
  explicit BatchLoop(Run& run) : run_(run) {}

  BatchResult train_batch(const Batch& batch);
  // `after_each` turn says whether to go on.
  void finish_data(const std::function<bool()>& after_each);
  std::optional<StepResult> finish_window();
  // Does what an exception or a save came before: the scheduler's step, and on_step.
  void catch_up();
  // Why the last window applied no step.
  const std::string& why_idle() const { return why_idle_; }

 private:
  using Clock = std::chrono::steady_clock;

  // `batch` is null on a rank that has no data left.
  BatchResult take_turn(const Batch* batch);
  void count(const Fates& fates);
  void complain_about(const Fates& fates, int64_t index, const std::vector<std::string>& anomalies) const;

  StepResult close_window();
  StepProgress progress_after(const Window& closing, bool applied);
  StepResult step_on(const Window& closing);
  StepResult retry(const Window& closing, const StepResult& overflow);
  void after_step(const StepResult& step);
  void note_idleness(const StepResult& step);
  void tell_of_step();

  Run& run_;
  std::optional<StepAhead> ahead_;
  Batch no_rows_;  // the last batch, emptied, for on_batch once this rank has no data left
  std::string why_idle_;
  std::string last_left_out_;
  bool has_checked_mode_ = false;
  std::optional<Clock::time_point> first_batch_began_;
  std::optional<Clock::time_point> window_began_;
};

}  // namespace ampguard::internal
