// Cuts a failed window down to the micro-batches, rows and time steps without which it would not fail at the same
// place.
#pragma once

#include <chrono>

#include "ampguard/diagnose/internal/examination.h"

namespace ampguard::internal {

using Deadline = std::chrono::steady_clock::time_point;

// `failed` has come from examining `window` with at least Scrutiny::kBlame. At the deadline the result is the smallest
// so far.
RecordedWindow shrink_window(const ReplaySubject& subject, const RecordedWindow& window, const Examination& failed,
                             Deadline deadline);

}  // namespace ampguard::internal
