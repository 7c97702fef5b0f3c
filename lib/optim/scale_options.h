// How a loss scale moves, in a GradScaler or in a Trainer.
#pragma once

#include <cstdint>
#include <limits>

namespace ampguard {

struct GradScalerOptions {
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  int64_t growth_interval = 2000;  // applied steps in a row before the scale grows
  int64_t hysteresis = 1;          // overflows in a row before it backs off
  double min_scale = 1;
  double max_scale = std::numeric_limits<float>::max();
  int64_t max_overflows_at_floor = 50;  // skips in a row that a lower scale cannot answer, before StalledError
  bool dynamic = true;                  // false keeps the scale at init_scale
  bool enabled = true;                  // false keeps it at 1, even for fp16; steps are still checked and skipped
};

// All that a scaler remembers from one iteration to the next.
struct GradScalerState {
  double scale = 1;
  int64_t clean_streak = 0;
  int64_t overflow_streak = 0;
  int64_t floor_streak = 0;

  bool operator==(const GradScalerState&) const = default;
};

}  // namespace ampguard
