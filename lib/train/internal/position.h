// How far a run has come, in all and in the epoch under way.
#pragma once

#include "ampguard/base/internal/snapshots.h"
#include "ampguard/checkpoint/internal/state.h"
#include "ampguard/train/trainer.h"

namespace ampguard::internal {

struct Position final : Part {
  Counts counts() {
    return {
        {"batches_seen", &batches_seen}, {"applied_steps", &applied_steps}, {"non_finite_streak", &non_finite_streak}};
  }
  void save(const StateWriter& out) override { out.add(counts()); }
  Restore check(const StateReader& in) override {
    Position loaded;
    in.read(loaded.counts());
    return [this, loaded] { *this = loaded; };
  }

  int64_t batches_seen = 0;
  int64_t applied_steps = 0;
  int64_t non_finite_streak = 0;
};

struct Epoch final : Part {
  Epoch(at::Device where, int64_t number) : device(where), so_far{.epoch = number} {}

  Counts counts() {
    return {{"number", &so_far.epoch},
            {"batches", &so_far.batches},
            {"batches_left_out", &so_far.batches_left_out},
            {"steps_applied", &so_far.steps_applied},
            {"steps_skipped", &so_far.steps_skipped},
            {"loss_count", &loss_count}};
  }
  void save(const StateWriter& out) override {
    out.add(counts());
    out.add("loss_sum", loss_sum);
    if (random_at_start) out.in("random").add(random_at_start->saved());
  }
  Restore check(const StateReader& in) override {
    Epoch loaded(device, 0);
    in.read(loaded.counts());
    loaded.loss_sum = in.number("loss_sum");
    if (in.has("random/0")) loaded.random_at_start.emplace(device, in.in("random").numbered());
    return [this, loaded] { *this = loaded; };
  }

  at::Device device;
  EpochResult so_far;
  double loss_sum = 0;
  int64_t loss_count = 0;
  std::optional<RandomSnapshot> random_at_start;  // from which a loader drew this epoch's order
};

}  // namespace ampguard::internal
