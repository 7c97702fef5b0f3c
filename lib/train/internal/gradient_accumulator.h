// Accumulates the gradients and losses of a window, which is the micro-batches that make up one step.
#pragma once

#include "ampguard/core/internal/snapshots.h"
#include "ampguard/optim/internal/gradient_sums.h"
#include "ampguard/train/internal/trainer_context.h"

namespace ampguard::internal {

struct GradientAccumulator : GradientSums {
  // Each rank saves its own sums, because adding them up sooner than the step does would change their rounding.
  void save(const TrainerContext& context, const StateWriter& out);
  // The restore has to run after the scaler's, because it converts the sums to the scale that was loaded.
  Part::Restore check(const TrainerContext& context, const StateReader& in);

  std::optional<double> mean_loss() const {
    return loss_count > 0 ? std::optional(loss_sum / loss_count) : std::nullopt;
  }

  int64_t batches = 0;  // Micro-batches that were left out count too.
  double loss_sum = 0;  // This sum and its count are over all ranks.
  double loss_count = 0;
  int64_t spoiled_by_scale = 0;  // This counts the losses that used the loss scale and were not finite.
  // A window from a checkpoint of version 1 has this set: in its sums, a bare loss counts as 1 and not as its rows.
  int64_t bare_counts_once = 0;

  // With retry_overflow, each micro-batch that was used is kept, so that it can run again.
  struct Kept {
    Tensors batch;
    RandomSnapshot random;
  };
  std::vector<Kept> kept;
};

}  // namespace ampguard::internal
