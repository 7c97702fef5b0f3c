// One micro-batch on every rank: its passes, its fate, and what it adds to the open window.
//
// On a GPU the one that ends a window runs ahead. It is presumed to count, its backward pass and the window's step are
// queued, and one wait brings both its loss and the verdict. If it is bad on any rank, the device calls that step off.
#pragma once

#include "ampguard/train/internal/forward_check.h"
#include "ampguard/train/internal/outside_gradients.h"
#include "ampguard/train/internal/run.h"

namespace ampguard::internal {

inline constexpr const char* kInLoss = "the loss function or the veto";
inline constexpr const char* kInStep = "the optimizer's step()";

// Of its first tensor, if that has any.
inline int64_t rows_of(const Batch& batch) {
  return !batch.empty() && batch[0].defined() && batch[0].dim() > 0 ? batch[0].size(0) : 0;
}

// A loader may reuse its tensors, and a loss function may change them.
Batch copy_of(const Batch& batch);

// `watched` keeps the graph for anomaly detection. Peers::before_backward() explains `witness`.
void run_backward(Run& run, const Loss& loss, bool watched = false, const at::Tensor& witness = {});
void prepare_step(Run& run);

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
  int64_t rows = 0;
  bool spoiled_by_scale = false;
  bool is_presumed = false;  // the host has not seen the loss yet
};
using Fates = std::vector<Fate>;  // one a rank

// A window's step that was taken with its last micro-batch, or what that step threw.
struct StepAhead {
  std::optional<StepResult> result;
  std::exception_ptr error;
  bool was_called_off = false;  // with nothing else in the window to step on
};

class MicroBatch {
 public:
  struct Outcome {
    Fates fates;
    std::optional<StepAhead> step;
    std::string anomaly;  // what was found, if this rank's status is kAnomalous
  };

  // `batch` is null on a rank that has no data left. If this throws, the run is as it was.
  static Outcome take(Run& run, const Batch* batch);

 private:
  MicroBatch(Run& run, const Batch* batch);

  Outcome take();
  Fates pass(const std::function<Fate()>& work);
  Fate attempt(const Batch& batch, bool may_run_ahead);
  bool can_run_ahead(const Loss& loss) const;
  Fate judged(Fate fate) const;
  Fate concluded(Fate fate);
  void drop();
  Fates settle(const Fates& presumed);
  StepAhead queue_step(const Fate& mine);
  void add_to(Window& window, const Fate& mine);

  Run& run_;
  const Batch* batch_;
  Batch kept_;
  Tensors parameters_;
  Traces traces_;
  RandomSnapshot drawn_from_;
  bool closes_window_;
  bool is_watched_;
  bool used_the_scale_ = false;
  std::optional<ForwardCheck> check_;
  std::optional<OutsideGradients> outside_;
  Outcome outcome_;
};

}  // namespace ampguard::internal
