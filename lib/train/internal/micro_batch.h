// One micro-batch on every rank: its passes, its fate, and what it adds to the open window.
#pragma once

#include "ampguard/optim/internal/unscaler.h"
#include "ampguard/train/internal/consensus.h"
#include "ampguard/train/internal/gradient_accumulator.h"
#include "ampguard/train/internal/gradient_sync.h"
#include "ampguard/train/internal/returned_draws.h"
#include "ampguard/train/internal/run_buffers.h"
#include "ampguard/train/internal/setup.h"

namespace ampguard::internal {

inline constexpr const char* kInLoss = "the loss function or the veto";

// A loader may reuse its tensors, and a loss function may change them.
Batch copy_of(const Batch& batch);

// What a rank tells the others of its micro-batch. One with no loss has a count of 0.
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
using MicroBatchResults = std::vector<MicroBatchResult>;  // one a rank

class MicroBatches {
 public:
  MicroBatches(Setup& setup, GradientSync& sync, Consensus& consensus, RunBuffers& buffers, ReturnedDraws& draws)
      : setup_(setup), sync_(sync), consensus_(consensus), buffers_(buffers), draws_(draws) {}

  struct Outcome {
    MicroBatchResults fates;
    std::string anomaly;  // what was found, if this rank's status is kAnomalous
  };
  // `batch` is null on a rank that has no data left. If this throws, the run is as it was.
  Outcome take(const Batch* batch, GradientAccumulator& window, bool ranks_share_a_seed);
  // It runs the kept batches of `closing` again, into a new window. That is empty if one of them has no loss now.
  std::optional<GradientAccumulator> run_again(const GradientAccumulator& closing);
  // The program may have changed the model since its first loss was looked at.
  void check_next_loss() { has_checked_first_loss_ = false; }

 private:
  struct Attempt;
  Outcome take_on_this_stream(const Batch* batch, GradientAccumulator& window);
  std::optional<Loss> evaluate(const Batch& batch, const GradientAccumulator& window);
  void run_backward(const Loss& loss, bool keeps_graph, bool runs_again);
  MicroBatchResult attempt(const Batch& batch, Attempt& state);
  MicroBatchResult conclude(const Batch* batch, Attempt& state);

  Setup& setup_;
  GradientSync& sync_;
  Consensus& consensus_;
  RunBuffers& buffers_;
  ReturnedDraws& draws_;
  std::shared_ptr<Unscaler> other_leaves_ = std::make_shared<Unscaler>(nullptr);
  bool has_checked_first_loss_ = false;
};

}  // namespace ampguard::internal
