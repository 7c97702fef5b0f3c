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
  Evaluator(Setup& setup, BatchLoop& loop)
      : setup_(setup), sync_(*loop.sync), averages_(loop.averages), position_(loop.position) {}

  NamedTensors weights_of(Weights kind) const { return setup_.adapter->as_weights_of(setup_.model, shards_of(kind)); }
  // These two throw Stopped if `stop` is given and becomes true.
  void refresh_statistics(const Batches& batches, const std::atomic<bool>* stop = nullptr);
  ValidationResult validate(const Batches& batches, const ValidationOptions& how,
                            const std::atomic<bool>* stop = nullptr);

 private:
  NamedTensors shards_of(Weights kind) const;
  Batches in_step(const Batches& batches, Call call, const std::atomic<bool>* stop);

  Setup& setup_;
  GradientSync& sync_;
  const SwaState& averages_;
  const Position& position_;
};

}  // namespace ampguard::internal
