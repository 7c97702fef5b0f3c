// How far a run has come, in all and in the epoch under way.
#pragma once

#include "ampguard/train/internal/metric_accumulator.h"
#include "ampguard/train/trainer.h"

namespace ampguard::internal {

struct Position final : Part {
  Counts counts() {
    return {{"batches_seen", &batches_seen},
            {"applied_steps", &applied_steps},
            {"non_finite_streak", &non_finite_streak},
            {"idle_windows", &idle_windows},
            {"validated_at", &validated_at},
            {"validated_average", &validated_average},
            {"is_scored", &is_scored},
            {"run", &run}};
  }
  void save(const StateWriter& out) override { out.add(counts()); }
  Restore check(const StateReader& in) override {
    Position loaded;
    in.read(loaded.counts());
    loaded.was_loaded = true;
    return [this, loaded] { *this = loaded; };
  }

  int64_t batches_seen = 0;
  int64_t applied_steps = 0;
  int64_t non_finite_streak = 0;
  int64_t idle_windows = 0;       // in a row with no applied step
  int64_t validated_at = 0;       // the applied steps at fit()'s last regular validation
  int64_t validated_average = 0;  // the terms of the SWA average that it scored, or 0 if it scored other weights
  int64_t is_scored = 0;          // whether fit() has validated the weights that it would leave now
  int64_t run = 0;                // a hash of the first batch's losses and rates, by which the run knows its own files

  // A load starts these afresh.
  bool was_loaded = false;
  bool has_reached_a_limit = false;        // the last fit() has
  std::optional<double> overflowed_scale;  // if the last step overflowed
};

struct Epoch final : Part {
  explicit Epoch(int64_t number = 0) : so_far{.epoch = number} {}

  Counts counts() {
    return {{"number", &so_far.epoch},
            {"batches", &so_far.batches},
            {"batches_left_out", &so_far.batches_left_out},
            {"steps_applied", &so_far.steps_applied},
            {"steps_skipped", &so_far.steps_skipped},
            {"bare_counts_once", &bare_counts_once}};
  }
  void save(const StateWriter& out) override {
    out.add(counts());
    out.add("loss_sum", loss_sum);
    out.add_weight("loss_count", loss_count);
    if (so_far.validation) save_result(*so_far.validation, out.in("validation"));
  }
  Restore check(const StateReader& in) override {
    Epoch loaded;
    in.read(loaded.counts());
    loaded.loss_sum = in.number("loss_sum");
    loaded.loss_count = in.weight("loss_count");
    loaded.so_far.validation = saved_result(in.in("validation"));
    return [this, loaded] { *this = loaded; };
  }

  int64_t number() const { return so_far.epoch; }
  EpochResult result() const {
    EpochResult now = so_far;
    if (loss_count > 0) now.loss = loss_sum / loss_count;
    if (now.validation) set_validation(now, *now.validation);
    return now;
  }
  static void set_validation(EpochResult& result, const ValidationResult& validation) {
    result.validation_loss =
        validation.metrics.contains("loss") ? std::optional(validation.metrics.at("loss")) : std::nullopt;
    result.validation = validation;
  }

  EpochResult so_far;
  double loss_sum = 0;
  double loss_count = 0;
  int64_t bare_counts_once = 0;  // as in Window
};

}  // namespace ampguard::internal
