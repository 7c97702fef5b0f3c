// The gradients of the micro-batches that make up one step.
#pragma once

#include <optional>
#include <unordered_map>

#include "ampguard/base/internal/snapshots.h"
#include "ampguard/checkpoint/internal/state.h"
#include "ampguard/train/internal/sparse_room.h"

namespace ampguard::internal {

struct Window {
  // Moves the parameters' gradients into the sums, times `count`. The sums are fp32 or wider, and apart from the
  // parameters so that a backward pass that fails halfway cannot spoil them.
  void absorb(const Tensors& parameters, double count);
  // Adds dense sums that are already weighted, one for each parameter or undefined, and may keep them.
  void add(const Tensors& more);

  // Makes the sums the parameters' gradients.
  void hand_over(const Tensors& parameters) const;

  int64_t batches = 0;  // left-out ones included
  double total_count = 0;
  double loss_sum = 0;  // this and its count are over all ranks
  double loss_count = 0;
  int64_t spoiled_by_scale = 0;  // losses that used the loss scale and were not finite
  Tensors sums;
  std::unordered_map<size_t, SparseRoom> rooms;  // for those that are sparse
  bool has_one_batch = false;                    // in all, so that its gradients need not be weighed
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
class OpenWindow final : public Part, public Window {
 public:
  explicit OpenWindow(Setup& setup) : setup_(setup) {}

  Window close() { return std::exchange<Window>(*this, {}); }
  void save(const StateWriter& out) override;
  // It is restored after the scaler.
  Restore check(const StateReader& in) override;

 private:
  bool is_wrapped(const at::Tensor& parameter) const;
  void read_kept(const StateReader& in, Window& loaded) const;

  Setup& setup_;
};

}  // namespace ampguard::internal
