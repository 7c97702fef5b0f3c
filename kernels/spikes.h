// Every back end shares this arithmetic for telling a spike from the recent steps.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/portability.h"
#include "kernels/step.h"

namespace ampguard::kernels {

AMPGUARD_ANYWHERE int64_t steps_in_history(const SpikeRule& rule) {
  return static_cast<int64_t>(rule.history[SpikeRule::kCount]);
}

AMPGUARD_ANYWHERE double* recent_losses(const SpikeRule& rule) { return rule.history + SpikeRule::kFields; }
AMPGUARD_ANYWHERE double* recent_norms(const SpikeRule& rule) { return recent_losses(rule) + rule.length; }

AMPGUARD_ANYWHERE bool can_judge_spikes(const SpikeRule& rule) {
  return rule.history != nullptr && steps_in_history(rule) >= 2 && steps_in_history(rule) >= rule.length / 2;
}

AMPGUARD_ANYWHERE double spike_limit(const SpikeRule& rule, const double* recent) {
  // Without a least deviation, any rise after a flat stretch would be a spike.
  constexpr double kLeastRelativeDeviation = 0.01;
  const int64_t count = steps_in_history(rule);
  double sum = 0;
  for (int64_t index = 0; index < count; ++index) sum += recent[index];
  const double mean = sum / static_cast<double>(count);
  double squares = 0;
  for (int64_t index = 0; index < count; ++index) squares += (recent[index] - mean) * (recent[index] - mean);
  const double deviation = sqrt(squares / static_cast<double>(count - 1));
  return mean + (rule.deviations * fmax(deviation, kLeastRelativeDeviation * fabs(mean)));
}

// A lone spike stays out of the history, where it would hide the next one. Spikes in a row go in, so that a lasting
// change of level is accepted after a few steps.
AMPGUARD_ANYWHERE void add_to_history(const SpikeRule& rule, double norm, bool is_spike) {
  const bool is_lone = is_spike && rule.history[SpikeRule::kFollowsASpike] == 0;
  rule.history[SpikeRule::kFollowsASpike] = is_spike ? 1 : 0;
  if (is_lone) return;
  int64_t count = steps_in_history(rule);
  if (count == rule.length) {
    --count;
    for (int64_t index = 0; index < count; ++index) {
      recent_losses(rule)[index] = recent_losses(rule)[index + 1];
      recent_norms(rule)[index] = recent_norms(rule)[index + 1];
    }
  }
  recent_losses(rule)[count] = rule.loss;
  recent_norms(rule)[count] = norm;
  rule.history[SpikeRule::kCount] = static_cast<double>(count + 1);
}

}  // namespace ampguard::kernels
