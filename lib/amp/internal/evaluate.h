// evaluate() calls the user's loss function under autocast and checks its result, for the Trainer and the Diagnoser.
#pragma once

#include "ampguard/amp/autocast.h"
#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/snapshots.h"
#include "ampguard/core/loss.h"

namespace ampguard::internal {

// Each way in which the function can say that a batch has no loss gives std::nullopt.
inline std::optional<Loss> call_loss_function(const LossFunction& function, const Batch& batch, at::Device device,
                                              at::ScalarType precision) {
  const Autocast autocast(device, precision);
  std::optional<Loss> loss = function(batch);
  if (!loss || !loss->mean.defined() || loss->count == 0) return std::nullopt;
  if (loss->is_bare && loss->count == 1) loss->count = std::max<int64_t>(rows_of(batch), 1);
  check_at_least("a loss's count", loss->count, 0);
  TORCH_CHECK_VALUE(loss->mean.numel() == 1, "ampguard: the loss must be one number, but is ", loss->mean.sizes());
  return loss;
}

// The caller of this form has to put BatchNorm's statistics back if they overflow.
inline std::optional<Loss> evaluate(const LossFunction& function, const Batch& batch, at::Device device,
                                    at::ScalarType precision) {
  const RollbackScope scope;
  return call_loss_function(function, batch, device, precision);
}

}  // namespace ampguard::internal
