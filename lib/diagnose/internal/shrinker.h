// Cuts a failed window down to the micro-batches, rows and time steps without which it would not fail at the same
// place.
#pragma once

#include "ampguard/diagnose/internal/examination.h"

namespace ampguard::internal {

// `failed` has come from examining `window` with at least Scrutiny::kBlame. At the subject's deadline, the result is
// the smallest so far.
RecordedWindow shrink_window(const ReplaySubject& subject, const RecordedWindow& window, const Examination& failed);

}  // namespace ampguard::internal
