// The passes of a run that take no step: validation, and the refresh of BatchNorm. Every method is collective.
#pragma once

#include <atomic>

#include "ampguard/train/internal/batch_loop.h"

namespace ampguard::internal {

// It ends a validation on every rank, when one has been told to stop.
// NOLINTNEXTLINE(bugprone-std-exception-baseclass): so that no handler in the source takes it for an error
struct Stopped {};

class Evaluator {
 public:
  Evaluator(TrainerContext& context, BatchLoop& loop)
      : context_(context), sync_(*loop.sync), averages_(loop.averages), progress_(loop.progress) {}

  NamedTensors weights_of(Weights kind) const {
    return context_.adapter->gather_weights(context_.model, shards_of(kind));
  }
  // These two throw Stopped if `stop` is given and becomes true.
  void refresh_statistics(const Batches& batches, const std::atomic<bool>* stop = nullptr);
  ValidationResult validate(const Batches& batches, const ValidationOptions& how,
                            const std::atomic<bool>* stop = nullptr);

 private:
  NamedTensors shards_of(Weights kind) const;
  Batches in_lockstep(const Batches& batches, SyncPoint call, const std::atomic<bool>* stop);

  TrainerContext& context_;
  GradientSync& sync_;
  const SwaState& averages_;
  const TrainingProgress& progress_;
};

}  // namespace ampguard::internal
