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
  // Set in a copy of the open window, for a micro-batch that may yet be left out. If this fp32 scalar is not finite,
  // the sums that the two share are left as they were.
  at::Tensor only_if_finite;
  std::optional<BufferSnapshot> buffers_at_start;

  // The micro-batches that were used, if they may have to be run again.
  struct Kept {
    Tensors batch;
    RandomSnapshot random;
  };
  std::vector<Kept> kept;
};

class Peers;
class ScalerState;
struct Setup;

// The window that is open, as a part of the run.
class OpenWindow final : public Part, public Window {
 public:
  // It is checked after `scale`.
  OpenWindow(Setup& setup, Peers& peers, const ScalerState& scale) : setup_(setup), peers_(peers), scale_(scale) {}

  Window close() { return std::exchange<Window>(*this, {}); }
  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

 private:
  Setup& setup_;
  Peers& peers_;
  const ScalerState& scale_;
};

}  // namespace ampguard::internal
