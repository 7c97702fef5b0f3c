// Autocast and loss scaling are separate switches. This is how an optimizer learns that the second was forgotten.
#pragma once

namespace ampguard::internal {

// Whether this thread has built a graph under fp16 autocast since it last used a scaler.
inline bool& fp16_pass_had_no_scaler() {
  thread_local bool had_none = false;
  return had_none;
}

}  // namespace ampguard::internal
