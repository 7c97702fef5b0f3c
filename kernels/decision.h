// Every back end shares this arithmetic for the decide phase.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/portability.h"
#include "kernels/reduce.h"
#include "kernels/scalar_lanes.h"
#include "kernels/spikes.h"
#include "kernels/step.h"

namespace ampguard::kernels {

inline constexpr int32_t kNoTensor = INT32_MAX;
// kTooLarge is added to the index of a tensor whose gradient is finite but may be too large to square, so that the
// tensor ranks behind every one that holds an inf or a NaN.
inline constexpr int32_t kTooLarge = 1 << 30;

// Totals are the sum of some chunks' partials.
struct Totals {
  double sum_of_squares = 0;
  int64_t non_finite = 0;
  int32_t first_non_finite = kNoTensor;
  int32_t non_finite_loss = 0;
};

AMPGUARD_ANYWHERE Totals combine(const Totals& a, const Totals& b) {
  return {
      .sum_of_squares = a.sum_of_squares + b.sum_of_squares,
      .non_finite = a.non_finite + b.non_finite,
      .first_non_finite = a.first_non_finite < b.first_non_finite ? a.first_non_finite : b.first_non_finite,
      .non_finite_loss = a.non_finite_loss | b.non_finite_loss,
  };
}

AMPGUARD_ANYWHERE FoundInf found_inf_of(const Step& step, const Chunk& chunk) {
  if (!step.already_unscaled) return {};
  const TensorSlot& slot = step.tensors[chunk.tensor];
  return chunk.index < slot.found_inf_count ? slot.found_inf[chunk.index] : FoundInf{};
}

// Adam squares the gradient for its second moment, and Muon for the norm of its direction.
AMPGUARD_ANYWHERE bool squares_gradient(const TensorSlot& slot) {
  return slot.second_moment != nullptr || slot.direction != nullptr;
}

AMPGUARD_ANYWHERE Totals totals_of_chunk(const Step& step, int64_t chunk) {
  const Partial partial = step.partials[chunk];
  const FoundInf found_inf = found_inf_of(step, step.chunks[chunk]);
  const int64_t non_finite = partial.non_finite > found_inf.non_finite ? partial.non_finite : found_inf.non_finite;
  const int32_t tensor = step.chunks[chunk].tensor;
  const bool too_large =
      partial.sum_of_squares > kLargestFloat && (step.keeps_squares || squares_gradient(step.tensors[tensor]));
  const int32_t suspect = too_large ? kTooLarge + tensor : kNoTensor;
  return {
      .sum_of_squares = partial.sum_of_squares,
      .non_finite = non_finite,
      .first_non_finite = non_finite > 0 ? tensor : suspect,
      .non_finite_loss = found_inf.non_finite_loss,
  };
}

// Measure and commit both multiply by this factor, so what is checked is exactly what is applied.
AMPGUARD_ANYWHERE float unscale_factor(const Step& step) {
  const double scale = step.already_unscaled ? 1.0 : static_cast<double>(step.scale->scale);
  return static_cast<float>(1.0 / (scale * step.divisor));
}

// The scale follows PyTorch's rule, with its products in double, and stays between a floor and a ceiling.
AMPGUARD_ANYWHERE ScaleState next_scale(const ScaleState& now, const ScalePolicy& policy, SkipCause skip_cause) {
  ScaleState next{.scale = now.scale, .skip_cause = skip_cause};
  if (skip_cause == SkipCause::kNonFiniteLoss) {
    // A non-finite loss says nothing about the scale, but it counts towards a stall.
    next.clean_streak = now.clean_streak;
    next.overflow_streak = now.overflow_streak;
    next.floor_streak = now.floor_streak + 1;
  } else if (skip_cause == SkipCause::kOverflow) {
    next.overflow_streak = now.overflow_streak + 1;
    next.floor_streak = now.scale <= policy.min_scale ? now.floor_streak + 1 : 0;
    if (next.overflow_streak >= policy.hysteresis) {
      next.scale = fmaxf(static_cast<float>(now.scale * policy.backoff_factor), policy.min_scale);
    }
  } else if (now.clean_streak + 1 < policy.growth_interval) {
    next.clean_streak = now.clean_streak + 1;
  } else {
    const auto grown = static_cast<float>(now.scale * policy.growth_factor);
    if (is_finite(grown)) next.scale = fminf(grown, policy.max_scale);
  }
  return next;
}

// The shards are added in rank order, so that every rank comes to the same bits.
AMPGUARD_ANYWHERE Totals totals_of_shards(const Step& step) {
  Totals totals;
  for (int64_t rank = 0; rank < step.shard_count; ++rank) {
    const Decision& shard = step.shard_decisions[rank];
    totals = combine(totals, {.sum_of_squares = shard.norm * shard.norm,
                              .non_finite = shard.non_finite,
                              .first_non_finite = shard.non_finite > 0 ? shard.first_non_finite : kNoTensor});
  }
  return totals;
}

AMPGUARD_ANYWHERE Decision make_decision(const Step& step, const Totals& own) {
  const Totals totals = step.shard_count > 0 ? totals_of_shards(step) : own;
  Decision decision{
      .next = step.pending != nullptr ? *step.pending : *step.scale,
      .norm = sqrt(totals.sum_of_squares),
      .non_finite = totals.non_finite,
      .first_non_finite = totals.non_finite > 0 ? totals.first_non_finite : -1,
      .scale = step.scale->scale,
      .non_finite_loss = totals.non_finite_loss,
  };
  if (totals.non_finite == 0 && step.earlier != nullptr) {
    decision.non_finite = step.earlier->non_finite;
    decision.first_non_finite = step.earlier->first_non_finite;
  }
  const double clip = step.max_norm > 0 ? fmin(1.0, step.max_norm / (decision.norm + 1e-6)) : 1.0;
  const double largest =
      step.max_value > 0 ? fmin(decision.norm * clip, static_cast<double>(step.max_value)) : decision.norm * clip;
  // A gradient too large to square counts as an overflow: with an infinite second moment its weight would never move.
  if (decision.non_finite == 0 && totals.first_non_finite != kNoTensor && largest * largest > kLargestFloat) {
    decision.non_finite = 1;
    decision.first_non_finite = totals.first_non_finite - kTooLarge;
  }
  const bool overflowed = decision.non_finite > 0;
  const SkipCause pending_cause = step.pending != nullptr ? step.pending->skip_cause : SkipCause::kNone;
  if (!step.has_gradient && !overflowed) {
    decision.next.skip_cause = pending_cause;
    return decision;
  }
  if (!overflowed && can_judge_spikes(step.spikes)) {
    const double loss_limit = spike_limit(step.spikes, recent_losses(step.spikes));
    const double norm_limit = spike_limit(step.spikes, recent_norms(step.spikes));
    if (step.spikes.loss > loss_limit || decision.norm > norm_limit) {
      // A spike says nothing about the scale, so the scale and its streaks stay as they are.
      decision.next.skip_cause = pending_cause;
      decision.outcome = Outcome::kSpike;
      decision.loss_limit = loss_limit;
      decision.norm_limit = norm_limit;
      return decision;
    }
  }
  decision.outcome = overflowed ? Outcome::kOverflow : Outcome::kApplied;
  const SkipCause cause = decision.non_finite_loss != 0 ? SkipCause::kNonFiniteLoss : SkipCause::kOverflow;
  decision.next = next_scale(*step.scale, step.policy, overflowed && cause > pending_cause ? cause : pending_cause);
  if (!overflowed) decision.clip = static_cast<float>(clip);
  return decision;
}

// Stores the step's decision, and returns its outcome.
AMPGUARD_ANYWHERE Outcome record_decision(const Step& step, const Totals& own) {
  Decision decision = make_decision(step, own);
  const bool is_spike = decision.outcome == Outcome::kSpike;
  if (step.spikes.history != nullptr && (is_spike || decision.outcome == Outcome::kApplied))
    add_to_history(step.spikes, decision.norm, is_spike);
  if (step.latest != nullptr) {
    decision.steps = step.latest->steps + 1;
    decision.applied_steps = step.latest->applied_steps + (decision.outcome == Outcome::kApplied ? 1 : 0);
    *step.latest = decision;
  }
  *step.decision = decision;
  return decision.outcome;
}

// This squares repeatedly, because the last bit of pow() differs between a CPU's library and a GPU's.
AMPGUARD_ANYWHERE double integer_power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent >>= 1) {
    if ((exponent & 1) != 0) result *= base;
    base *= base;
  }
  return result;
}

// Counts an applied step for one tensor, and works out the factors that depend on its counts.
AMPGUARD_ANYWHERE void advance_tensor(const Step& step, int64_t tensor) {
  const TensorSlot& slot = step.tensors[tensor];
  Progress progress = step.progress[tensor];
  Coefficients coefficients;
  if (slot.gradient != nullptr) {
    const GroupRule& group = step.groups[slot.group];
    ++progress.steps;
    coefficients.one_minus_beta1 =
        group.init_momentum_from_grad != 0 && progress.first_moment_begun == 0 ? 1.0F : group.one_minus_beta1;
    if (slot.first_moment != nullptr) progress.first_moment_begun = 1;
    coefficients.step_size = static_cast<float>(
        fmin(group.lr / (1 - integer_power(group.bias_beta1, progress.steps)), static_cast<double>(kLargestFloat)));
    coefficients.second_correction = static_cast<float>(1 / sqrt(1 - integer_power(group.bias_beta2, progress.steps)));
    coefficients.noise_counter = static_cast<uint32_t>(hash_of(slot.noise_seed, progress.steps)) + slot.first_index;
  }
  if (slot.average != nullptr) {
    ++progress.averaged;
    coefficients.one_minus_ema_decay = progress.averaged == 1 ? 1.0F : step.one_minus_ema_decay;
  }
  step.progress[tensor] = progress;
  step.coefficients[tensor] = coefficients;
}

}  // namespace ampguard::kernels
