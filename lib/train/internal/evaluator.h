// Runs the passes that take no step: validation, and the refresh of BatchNorm's statistics. All ranks call each method
// together.
#pragma once

#include <atomic>

#include "ampguard/train/internal/batch_loop.h"

namespace ampguard::internal {

// This exception ends a validation on every rank when one of them has been asked to stop.
// NOLINTNEXTLINE(bugprone-std-exception-baseclass): so that no handler in the source takes it for an error
struct Stopped {};

class Evaluator {
 public:
  explicit Evaluator(BatchLoop& loop) : context_(loop.context), loop_(loop) {}

  NamedTensors weights_of(Weights kind) const {
    return context_.adapter->gather_weights(context_.model, shards_of(kind));
  }
  // Both passes throw Stopped if `stop` is given and becomes true.
  void refresh_statistics(const Batches& batches, const std::atomic<bool>* stop = nullptr);
  ValidationResult validate(const Batches& batches, const ValidationOptions& how,
                            const std::atomic<bool>* stop = nullptr);

 private:
  NamedTensors shards_of(Weights kind) const;
  Batches in_lockstep(const Batches& batches, SyncPoint point, const std::atomic<bool>* stop);

  TrainerContext& context_;
  BatchLoop& loop_;
};

}  // namespace ampguard::internal
