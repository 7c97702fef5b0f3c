// One micro-batch on every rank: its passes, its fate, and what it adds to the open window.
#pragma once

#include "ampguard/distributed/internal/consensus.h"
#include "ampguard/distributed/internal/gradient_sync.h"
#include "ampguard/state/internal/returned_draws.h"
#include "ampguard/state/internal/run_buffers.h"
#include "ampguard/step/internal/unscaler.h"
#include "ampguard/train/internal/setup.h"
#include "ampguard/train/internal/window.h"

namespace ampguard::internal {

inline constexpr const char* kInLoss = "the loss function or the veto";

// A loader may reuse its tensors, and a loss function may change them.
Batch copy_of(const Batch& batch);

// What a rank tells the others of its micro-batch. One with no loss has a count of 0.
struct Fate {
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
using Fates = std::vector<Fate>;  // one a rank

class MicroBatches {
 public:
  MicroBatches(Setup& setup, GradientSync& sync, Consensus& consensus, RunBuffers& buffers, ReturnedDraws& draws)
      : setup_(setup), sync_(sync), consensus_(consensus), buffers_(buffers), draws_(draws) {}

  struct Outcome {
    Fates fates;
    std::string anomaly;  // what was found, if this rank's status is kAnomalous
  };
  // `batch` is null on a rank that has no data left. If this throws, the run is as it was.
  Outcome take(const Batch* batch, Window& window, bool ranks_share_a_seed);
  // It runs the kept batches of `closing` again, into a new window. That is empty if one of them has no loss now.
  std::optional<Window> run_again(const Window& closing);
  // The program may have changed the model since its first loss was looked at.
  void check_next_loss() { has_checked_first_loss_ = false; }

 private:
  struct Attempt;
  Outcome take_on_this_stream(const Batch* batch, Window& window);
  std::optional<Loss> evaluate(const Batch& batch, const Window& window);
  void run_backward(const Loss& loss, bool keeps_graph, bool runs_again);
  Fate attempt(const Batch& batch, Attempt& state);
  Fate conclude(const Batch* batch, Attempt& state);

  Setup& setup_;
  GradientSync& sync_;
  Consensus& consensus_;
  RunBuffers& buffers_;
  ReturnedDraws& draws_;
  std::shared_ptr<Unscaler> other_leaves_ = std::make_shared<Unscaler>(nullptr);
  bool has_checked_first_loss_ = false;
};

}  // namespace ampguard::internal
