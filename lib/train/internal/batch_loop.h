// Takes a run through its micro-batches and windows. trainer.cc takes it through epochs.
#pragma once

#include "ampguard/train/internal/run.h"

namespace ampguard::internal {

class BatchLoop {
 public:
  explicit BatchLoop(Run& run) : run_(run) {}

  BatchResult train_batch(const Batch& batch);
  void finish_data();
  std::optional<StepResult> finish_window();
  bool is_mid_batch() const { return mid_batch_; }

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
  };
  using Fates = std::vector<Fate>;  // one a rank

  // `batch` is null on a rank that has no data left.
  BatchResult take_turn(const Batch* batch);
  Fates run_micro_batch(const Batch* batch);
  Fate forward_and_backward(const Batch& batch, bool watched, const BufferSnapshot& buffers);
  void count(const Fates& fates);
  void complain_about(const Fates& fates, int64_t index, const std::vector<std::string>& anomalies) const;

  StepResult close_window();
  StepResult step_on(const Window& closing);
  StepResult retry(const Window& closing, const StepResult& overflow);
  void announce(const StepResult& step);

  Run& run_;
  Batch no_rows_;        // the last batch, emptied, for on_batch once this rank has no data left
  std::string anomaly_;  // what was found in the last batch of status kAnomalous
  bool mid_batch_ = false;
};

}  // namespace ampguard::internal
