// These options say how a loss scale moves, in a GradScaler or in a Trainer.
#pragma once

#include <cstdint>
#include <limits>

namespace ampguard {

struct GradScalerOptions {
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  int64_t growth_interval = 2000;  // The scale grows after this many applied steps in a row.
  int64_t hysteresis = 1;          // The scale backs off after this many overflows in a row.
  double min_scale = 1;
  double max_scale = std::numeric_limits<float>::max();
  // StalledError follows this many skips in a row that a lower scale cannot answer.
  int64_t max_overflows_at_floor = 50;
  bool dynamic = true;  // If this is false, the scale stays at init_scale.
  bool enabled = true;  // If this is false, the scale is 1, even for fp16. Steps are still checked and skipped.
};

// This is all that a scaler remembers from one iteration to the next.
struct GradScalerState {
  double scale = 1;
  int64_t clean_streak = 0;
  int64_t overflow_streak = 0;
  int64_t floor_streak = 0;

  bool operator==(const GradScalerState&) const = default;
};

}  // namespace ampguard
