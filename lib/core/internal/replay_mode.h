// A ReplayMode tells the layers of the library that a pass is being run again, for a recording or a diagnosis.
#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

#include <atomic>

#include "ampguard/core/types.h"

namespace ampguard::internal {

// A SyncBatchNorm has exchanged these fp64 rows, one for each rank. Coordinator explains `subject` and `round`.
struct SharedStatistics {
  int64_t subject = 0;
  int64_t round = 0;
  bool in_backward = false;
  at::Tensor rows;
};

// Unlike a thread_local, debug info reaches the threads of replicas and of autograd. LibTorch reads this kind only in
// its mobile runtime.
struct ReplayMode final : c10::DebugInfoBase {
  static auto kind() { return c10::DebugInfoKind::MOBILE_RUNTIME_INFO; }
  // The result is null outside a replay.
  static const ReplayMode* current() { return dynamic_cast<ReplayMode*>(c10::ThreadLocalDebugInfo::get(kind())); }

  bool keeps_activations = false;  // recompute() then runs its block once, so that the block's graph can be seen.
  bool is_alone = false;           // The other ranks are not running this pass, and so would never answer a collective.

  // A GradScaler that the loss function calls has this scale, and changes nothing of its own.
  double loss_scale = 1;
  mutable std::atomic<bool> has_used_the_scale = false;

  // The other ranks' rows of `statistics` stand in for those ranks.
  std::vector<SharedStatistics> statistics;
  int64_t rank = 0;
  double weight = 1;        // The batch had this weight among the ranks.
  double scale_factor = 1;  // The backward pass that is under way has this many times the loss scale of those rows.
};

}  // namespace ampguard::internal
