// Counts how far training has come, in all and in the current epoch.
#pragma once

#include "ampguard/train/internal/metric_accumulator.h"
#include "ampguard/train/trainer.h"

namespace ampguard::internal {

struct TrainingProgress final : Part {
  Counts counts() {
    return {{"batches_seen", &batches_seen},
            {"applied_steps", &applied_steps},
            {"non_finite_streak", &non_finite_streak},
            {"idle_windows", &idle_windows},
            {"validated_at", &validated_at},
            {"validated_average", &validated_average},
            {"is_scored", &is_validated},
            {"run", &fingerprint}};
  }
  void save(const StateWriter& out) override { out.add(counts()); }
  Restore check(const StateReader& in) override {
    TrainingProgress loaded;
    in.read(loaded.counts());
    loaded.was_loaded = true;
    return [this, loaded] { *this = loaded; };
  }

  int64_t batches_seen = 0;
  int64_t applied_steps = 0;
  int64_t non_finite_streak = 0;
  int64_t idle_windows = 0;       // This counts the windows in a row that have applied no step.
  int64_t validated_at = 0;       // This is `applied_steps` as of fit()'s last regular validation.
  int64_t validated_average = 0;  // That validation scored an SWA average of this many terms, or other weights if 0.
  int64_t is_validated = 0;       // This is 1 if fit() has validated the weights that it would leave in the model now.
  int64_t fingerprint = 0;        // A run recognizes its own files by this hash of its first batch's losses and rates.

  // The remaining fields are not saved.
  bool was_loaded = false;
  bool has_reached_a_limit = false;        // This is set if the last fit() ended at one of its limits.
  std::optional<double> overflowed_scale;  // This is set if the last step overflowed.
};

struct EpochProgress final : Part {
  explicit EpochProgress(int64_t number = 0) : so_far{.epoch = number} {}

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
    EpochProgress loaded;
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

    return now;
  }

  EpochResult so_far;
  double loss_sum = 0;
  double loss_count = 0;
  int64_t bare_counts_once = 0;  // GradientAccumulator explains its field of this name.
};

}  // namespace ampguard::internal
