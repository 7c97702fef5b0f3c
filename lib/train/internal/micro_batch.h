// Runs one micro-batch on every rank: forward, the decision whether it is used, backward, and adding its gradients to
// the open window.
#pragma once

#include "ampguard/diagnose/internal/window_keeper.h"
#include "ampguard/optim/internal/unscaler.h"
#include "ampguard/train/internal/buffer_tracker.h"
#include "ampguard/train/internal/gradient_accumulator.h"
#include "ampguard/train/internal/gradient_sync.h"
#include "ampguard/train/internal/random_rollback.h"
#include "ampguard/train/internal/rank_consistency.h"
#include "ampguard/train/internal/trainer_context.h"

namespace ampguard::internal {

// Each rank sends this result of its micro-batch to the others. A micro-batch with no loss has a count of 0.
struct MicroBatchResult {
  bool is_used() const { return status == BatchStatus::kUsed; }
  bool is_left_out() const { return !is_used() && status != BatchStatus::kNoData; }
  bool is_anomalous() const { return status == BatchStatus::kAnomalous; }
  bool is_non_finite() const {
    return status == BatchStatus::kNonFiniteLoss || status == BatchStatus::kNonFiniteStatistics;
  }

  BatchStatus status = BatchStatus::kNoLoss;
  double loss = 0;
  int64_t count = 0;
  double weight = 0;
  bool is_bare = false;
  bool spoiled_by_scale = false;
};
using MicroBatchResults = std::vector<MicroBatchResult>;  // There is one for each rank.

class MicroBatchRunner {
 public:
  MicroBatchRunner(TrainerContext& context, GradientSync& sync, RankConsistency& consistency, BufferTracker& buffers,
                   RandomRollback& rollback, WindowKeeper& keeper)
      : context_(context),
        sync_(sync),
        consistency_(consistency),
        buffers_(buffers),
        rollback_(rollback),
        keeper_(keeper) {}

  struct Outcome {
    MicroBatchResults results;
    std::string anomaly;  // This text says what was found, if this rank's status is kAnomalous.
  };
  // `batch` is null on a rank that has no data left. If this throws, the micro-batch has left no trace.
  Outcome run(const Batch* batch, GradientAccumulator& window, bool ranks_share_a_seed);
  // Runs the kept batches of `closing` again, into a new window. There is none if one of them has no loss this time.
  std::optional<GradientAccumulator> run_again(const GradientAccumulator& closing);
  // Has the next loss checked for mistakes as the first one was, because the program may have changed the model.
  void check_next_loss() { has_checked_first_loss_ = false; }

 private:
  struct Attempt;
  Outcome run_on_current_stream(const Batch* batch, GradientAccumulator& window);
  std::optional<Loss> evaluate(const Batch& batch, const GradientAccumulator& window);
  void run_backward(const Loss& loss, bool keeps_graph, bool runs_again);
  MicroBatchResult attempt(const Batch& batch, Attempt& state);
  MicroBatchResult attempt_with_retry(const Batch* batch, Attempt& state);

  TrainerContext& context_;
  GradientSync& sync_;
  RankConsistency& consistency_;
  BufferTracker& buffers_;
  RandomRollback& rollback_;
  WindowKeeper& keeper_;
  std::shared_ptr<Unscaler> other_leaves_ = std::make_shared<Unscaler>(nullptr);
  bool has_checked_first_loss_ = false;
};

}  // namespace ampguard::internal
