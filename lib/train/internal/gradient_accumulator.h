// The gradients of the micro-batches that make up one step.
#pragma once

#include "ampguard/core/internal/snapshots.h"
#include "ampguard/core/internal/state.h"
#include "ampguard/optim/internal/gradient_sums.h"

namespace ampguard::internal {

struct GradientAccumulator : GradientSums {
  int64_t batches = 0;  // left-out ones included
  double loss_sum = 0;  // this and its count are over all ranks
  double loss_count = 0;
  int64_t spoiled_by_scale = 0;  // losses that used the loss scale and were not finite
  // If this is set, a bare loss counts as 1 and not as its rows. A window can be loaded whose sums were begun so.
  int64_t bare_counts_once = 0;

  // The micro-batches that were used, if they may have to be run again.
  struct Kept {
    Tensors batch;
    RandomSnapshot random;
  };
  std::vector<Kept> kept;
};

struct Setup;

// The window that is open, as a part of the run. Each rank saves its own sums, because adding them up sooner than the
// step does would change their rounding.
class OpenAccumulator final : public Part, public GradientAccumulator {
 public:
  explicit OpenAccumulator(Setup& setup) : setup_(setup) {}

  GradientAccumulator close() { return std::exchange<GradientAccumulator>(*this, {}); }
  void save(const StateWriter& out) override;
  // It is restored after the scaler.
  Restore check(const StateReader& in) override;

 private:
  bool is_wrapped(const at::Tensor& parameter) const;
  void read_kept(const StateReader& in, GradientAccumulator& loaded) const;

  Setup& setup_;
};

}  // namespace ampguard::internal
