// Keeps a Trainer's place in the epoch's data, so that a resumed epoch goes on with its first untrained batch.
//
// A seekable source is told that batch's index, and a stateful source has its saved state loaded. Any other source is
// replayed: it runs again from the start, with the random numbers that it had, and the batches already trained on are
// skipped. The resume is refused if the skipped batches are not those that the epoch had.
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

  // kPeek fetches a batch only to learn whether the epoch has one more.
  enum class Demand : uint8_t { kNextBatch, kPeek, kNone };
  struct Consumer {
    std::function<Demand()> demand;  // The demand is the same on every rank.
    // `take` has to call count_batch() as soon as the batch counts, which is before any callback can save.
    Batches::Visitor take;
    const std::atomic<bool>& stop_requested;
    bool ranks_share_a_seed;
  };
  // Where the ranks' passes end differently, the later enumerator wins.
  enum class PassEnd : uint8_t { kExhausted, kMoreRemain, kStopped };
  // Feeds `consumer` from the current place, and returns how this rank's pass ended. All ranks call this together.
  PassEnd iterate(const Batches& batches, int64_t epoch, const Consumer& consumer);
  // A rank whose data has ended counts the others' batches too, so that the index is the same on all ranks.
  void count_batch();

  bool has_begun() const { return state_.start.has_value(); }
  int64_t next_index() const { return state_.next_index; }
  // A stateful source keeps its place through both calls, but restart_epoch() gives up one that cannot be loaded.
  void end_epoch();
  void restart_epoch();

  // Gives a stateful source the place that was loaded. While the result lives, that source is asked for its place at
  // each save between two epochs, because a callback may have moved it.
  [[nodiscard]] ScopeGuard follow(const Batches& batches);
  // Returns a source for another pass over the last epoch's data, for which a stateful source has to be rewound.
  Batches whole_epoch(const Batches& batches) const;

  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

 private:
  class Pass;

  // The digest is a sum of one checksum for each row, so it does not depend on how rows are dealt to batches and ranks.
  struct RowSummary {
    int64_t rows = 0;
    uint64_t digest = 0;
    void add(const RowSummary& more) { *this = {.rows = rows + more.rows, .digest = digest + more.digest}; }
  };
  // A Sample holds some values of each row of a batch. They reach the host with the batch's loss, at no further wait.
  struct Sample {
    explicit Sample(const Batch& batch, bool with_values);
    RowSummary summary() const;
    int64_t rows;
    std::vector<HostCopy> values;
  };

  struct State {
    int64_t next_index = 0;
    int64_t order = 0;         // This is the kind of the source, or a seekable one's order(), or 0 if that is unknown.
    RowSummary consumed = {};  // This covers the batches that this rank has had in the epoch.
    bool knows_rows = true;
    bool knows_digest = true;
    std::optional<RandomSnapshot> start = std::nullopt;  // The generators were in this state when the epoch began.
    // The source shares the generators with the loss function. For each batch for which the source drew from them, this
    // has the states that it found.
    std::map<int64_t, Tensors> draws = {};

    // A place is the state of a stateful source.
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
