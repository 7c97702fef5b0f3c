// A run's place in the epoch's data, and the way back to it.
//
// A seekable source is told the place, and a stateful one has it loaded. Any other is gone through again with the
// random numbers that it had, and the batches that are passed over are compared with those that the epoch has had.
#pragma once

#include <atomic>

#include "ampguard/core/batches.h"
#include "ampguard/core/internal/device_access.h"
#include "ampguard/core/internal/snapshots.h"
#include "ampguard/core/internal/state.h"
#include "ampguard/distributed/internal/control_plane.h"

namespace ampguard::internal {

class DataCursor final : public Part {
 public:
  DataCursor(at::Device device, ControlPlane& control_plane) : device_(device), control_plane_(control_plane) {}

  enum class Demand : uint8_t { kNextBatch, kPeek, kNone };
  struct Consumer {
    std::function<Demand()> demand;  // the same on every rank
    // It calls count_turn() as soon as the batch counts, which is before any callback can save the run.
    Batches::Visitor take;
    const std::atomic<bool>& stop_requested;
    bool ranks_share_a_seed;
  };
  enum class PassEnd : uint8_t { kExhausted, kMoreRemain, kStopped };
  // Collective. It goes on from the place, and says how this rank's pass has ended.
  PassEnd iterate(const Batches& batches, int64_t epoch, const Consumer& consumer);
  // The ranks take a turn even if this one has no batch left.
  void count_batch();

  bool has_begun() const { return state_.start.has_value(); }
  int64_t batches() const { return state_.batches; }
  // A stateful source keeps its place through both of these, but the second gives up one that cannot be loaded.
  void end_epoch();
  void restart_epoch();

  // While the result lives, a stateful source is asked for its place whenever the run is saved between two epochs,
  // because a callback may have moved it. A place that was loaded goes into it now.
  [[nodiscard]] ScopeGuard follow(const Batches& batches);
  // A stateful source begins where the last epoch did.
  Batches whole_epoch(const Batches& batches) const;

  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

 private:
  class Pass;

  // The digest is a sum over a sample of each row, so it does not depend on how the rows are dealt out.
  struct Contents {
    int64_t rows = 0;
    uint64_t digest = 0;
    void add(const Contents& more) { *this = {.rows = rows + more.rows, .digest = digest + more.digest}; }
  };
  // A batch's sample, which reaches the host with its loss.
  struct Sample {
    explicit Sample(const Batch& batch, bool with_values);
    Contents contents() const;
    int64_t rows;
    std::vector<HostCopy> values;
  };

  struct State {
    int64_t batches = 0;
    int64_t order = 0;       // which kind of source it is, and for a seekable one its order(); 0 if that is unknown
    Contents consumed = {};  // this rank's
    bool knows_rows = true;
    bool knows_digest = true;
    std::optional<RandomSnapshot> start = std::nullopt;
    // The source shares the generators with the loss function. These are their states after each turn at which it drew.
    std::map<int64_t, Tensors> draws = {};
    std::optional<NamedTensors> place = std::nullopt;
    std::optional<NamedTensors> place_at_start = std::nullopt;
    bool place_is_to_be_loaded = false;
    bool place_is_of_other_ranks = false;
    int64_t is_exhausted = 0;
    int64_t draws_on_gpu = 0;
  };

  void read_place_between_epochs();
  void begin(const Batches& batches, int64_t epoch);

  at::Device device_;
  ControlPlane& control_plane_;
  State state_;
  Stateful* followed_ = nullptr;
  std::optional<Sample> next_sample_;
  std::optional<NamedTensors> next_place_;
};

}  // namespace ampguard::internal
