// A WindowKeeper holds the micro-batches of the open window, so that the window can be run again if it fails.
//
// Copying a large batch would cost a GPU run several percent, so the keeper only refers to a batch unless that is
// unsafe. It watches the first batches, and copies all from then on if their memory is filled again or written to.
#pragma once

#include <deque>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/snapshots.h"
#include "ampguard/diagnose/internal/recorded_window.h"

namespace ampguard::internal {

class WindowKeeper {
 public:
  // Beyond `max_bytes` the oldest batches are dropped, but never the latest.
  WindowKeeper(at::Device device, int64_t max_bytes) : device_(device), max_bytes_(max_bytes) {}

  // Call this before the loss function sees the batch, with the buffers as they then are.
  void begin_batch(const Batch& batch, const BufferSnapshot& buffers);
  // `drawn_from` holds the generators at the start of the latest attempt, whose draws `scope` has listed.
  void note_draws(const RandomSnapshot& drawn_from, const RandomScope& scope);
  // The caller fills in the batch's loss and the like.
  RecordedBatch& latest() { return open_.batches.back().recorded; }
  // Batches are numbered from 1, so the latest has this number. One that is not in the window has no place.
  int64_t batches_seen() const { return batches_seen_; }
  std::optional<size_t> place_of(int64_t number) const;
  RecordedBatch& at(size_t place) { return open_.batches.at(place).recorded; }
  // The latest batch has left no trace, so it is no part of the window.
  void drop_latest();

  struct Window {
    struct Kept {
      RecordedBatch recorded;
      std::optional<BufferSnapshot> buffers;
      std::vector<std::optional<int64_t>> versions = {};  // Only a tensor that is not a copy has one.
      int64_t bytes = 0;
      int64_t number = 0;
    };
    // Returns copies of the batches, which stay as they are. The caller fills in the window's other facts.
    RecordedWindow copy(const torch::nn::Module& model) const;

    std::deque<Kept> batches;
    bool is_whole = true;
  };
  const Window& window() const { return open_; }
  Window end_window() { return std::exchange(open_, {}); }
  // Some of the window's batches came before a checkpoint was loaded.
  void begin_midway() { open_ = {.batches = {}, .is_whole = false}; }

 private:
  struct Seen {
    WeakMemory memory;
    WeakTensor tensor;
    int64_t offset = 0;
    int64_t version = 0;
  };
  void watch_for_reuse(const Batch& batch);

  at::Device device_;
  int64_t max_bytes_;
  Window open_;
  int64_t batches_seen_ = 0;
  std::deque<std::vector<Seen>> recent_;
  bool always_copies_ = false;
};

}  // namespace ampguard::internal
