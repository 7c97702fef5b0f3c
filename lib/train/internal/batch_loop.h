// Takes a run through its micro-batches and windows. epoch_loop.h takes it through epochs.
#pragma once

#include "ampguard/train/internal/run.h"

namespace ampguard::internal {

// Of its first tensor, if that has any.
inline int64_t rows_of(const Batch& batch) {
  return !batch.empty() && batch[0].defined() && batch[0].dim() > 0 ? batch[0].size(0) : 0;
}

class ForwardCheck;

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
  // What a rank tells the others of its micro-batch. One with no loss has a count of 0.
  struct Fate {
    bool is_left_out() const { return status != BatchStatus::kUsed && status != BatchStatus::kNoData; }
    bool is_anomalous() const { return status == BatchStatus::kAnomalous; }
    bool is_non_finite() const {
      return status == BatchStatus::kNonFiniteLoss || status == BatchStatus::kNonFiniteStatistics;
    }

    BatchStatus status = BatchStatus::kNoLoss;
    double loss = 0;
    int64_t count = 0;
    double weight = 0;
    int64_t rows = 0;
    bool spoiled_by_scale = false;
  };
  // A window's step that was taken with its last micro-batch, or what that step threw.
  struct StepAhead {
    std::optional<StepResult> result;
    std::exception_ptr error;
  };
  using Clock = std::chrono::steady_clock;
  using Fates = std::vector<Fate>;  // one a rank

  // `batch` is null on a rank that has no data left.
  BatchResult take_turn(const Batch* batch);
  Fates run_micro_batch(const Batch* batch);
  Fate forward_and_backward(const Batch& batch, bool watched, const BufferSnapshot& buffers);
  void backward(const Loss& loss, bool watched);
  bool closes_window() const { return run_.window.batches + 1 >= run_.options.accumulate; }
  bool can_run_ahead(const Loss& loss, bool watched) const;
  void step_ahead(const ForwardCheck& check, double weight);
  void prepare_step();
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
  Batch no_rows_;        // the last batch, emptied, for on_batch once this rank has no data left
  std::string anomaly_;  // what was found in the last batch of status kAnomalous
  std::string why_idle_;
  std::string last_left_out_;
  bool has_checked_mode_ = false;
  std::optional<Clock::time_point> first_batch_began_;
  std::optional<Clock::time_point> window_began_;
};

}  // namespace ampguard::internal
