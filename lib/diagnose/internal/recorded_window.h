// A RecordedWindow has all that decides what a window's passes compute, apart from the model and the loss function.
#pragma once

#include <cmath>
#include <set>

#include "ampguard/core/batches.h"
#include "ampguard/core/internal/replay_mode.h"
#include "ampguard/diagnose/diagnosis.h"

namespace ampguard::internal {

// A Draw is the result of one random operator, on the CPU. A mask is kept as bool.
struct Draw {
  // The program called this operator, of which the random one may be a part. A distribution's parameters follow.
  std::string owner;
  at::Tensor values;
};

// Rows or time steps have been cut out of a batch, whose draws still have the old size.
struct Cut {
  int64_t size = 0;
  std::vector<int64_t> kept;
};

struct RecordedBatch {
  Batch tensors;
  std::vector<bool> is_on_device = {};  // Each such tensor goes to the model's device, and the others to the CPU.
  // If this is unset, the buffers are as the last batch that was used has left them.
  std::optional<NamedTensors> buffers = std::nullopt;

  Tensors generators = {};  // These are RandomSnapshot::saved(), with the batch's own GPU in the place of GPU 0.
  Tensors drawn_from = {};  // These are RandomScope::states_drawn_from().
  std::vector<Draw> draws = {};
  std::optional<Cut> cut = std::nullopt;

  int64_t rank = 0;
  std::vector<SharedStatistics> statistics = {};

  std::optional<double> loss = std::nullopt;
  double weight = 0;
  bool was_used = false;
  // A shrunken batch has this share of the recorded one's elements. Its gradients are scaled down by as much, or they
  // would grow, and a healthy row would seem to overflow or to be a spike.
  double share = 1;
};

// An optimizer's part in a diagnosis is which of the model's parameters it moves, and what else it has.
struct Trained {
  std::set<std::string> not_in_optimizer = {};
  std::set<std::string> at_zero_rate = {};
  Tensors outside = {};
};

struct RecordedWindow {
  std::optional<FailureKind> failure = std::nullopt;
  at::ScalarType precision = at::kFloat;
  double scale = 1;
  double recorded_scale = 1;  // The ranks' shared statistics carry this scale, whatever `scale` is changed to.
  bool was_on_gpu = false;
  bool overflow_fails = false;  // The run has stalled at the floor of its scale, so no overflow is routine.
  double loss_limit = INFINITY;
  double norm_limit = INFINITY;
  Trained trained = {};
  std::set<std::string> data_buffers = {};  // These buffers hold data, and so are no caches that may stay grown.

  std::vector<RecordedBatch> batches = {};
  bool is_whole = true;  // This is false if a batch has been dropped, or was written to before it was copied.
  // A shrunken window may be too small for the mended model: if that ignores the one bad row, its mean is 0 / 0. These
  // batches are from just before the first cut to one entry. They fail alike, and decide whether the window still
  // fails.
  std::vector<RecordedBatch> spare = {};
  // A shrunken window's mean is still over the weight of the recorded one, which this then holds.
  std::optional<double> weight_before_shrinking = std::nullopt;
};

}  // namespace ampguard::internal
