// Implements fit(): it takes training through its epochs, validates, saves, and decides when to end.
#pragma once

#include "ampguard/train/internal/data_cursor.h"
#include "ampguard/train/internal/evaluator.h"
#include "ampguard/train/internal/stop_signals.h"
#include "ampguard/train/internal/trainer_files.h"

namespace ampguard::internal {

// FitState is what fit() keeps from one call to the next.
struct FitState {
  DataCursor data;
  BestSoFar best = BestSoFar();
  // This second monitor sees only regular validations. If it saw the extra one with which a fit() ends, a pause would
  // change when the patience runs out.
  BestSoFar patience = BestSoFar();
  std::atomic<bool> stop_requested = false;
  bool was_stopped = false;
};

class EpochLoop {
 public:
  // All ranks construct an EpochLoop together. The constructor throws for options that do not go together, and with
  // `resume` it loads the checkpoint.
  EpochLoop(BatchLoop& loop, FitState& state, TrainerFiles& files, const Batches& batches, const FitOptions& options);
  std::vector<EpochResult> fit();

 private:
  void check_options() const;
  void refuse_to_do_nothing() const;
  bool has_epochs_left() const { return !epochs_ || loop_.epoch.number() < *epochs_; }
  bool is_at_a_limit_of_steps() const;
  // Trains on the rest of the epoch's data, and returns false if fit() has to end with the epoch still open.
  bool train_epoch();
  void queue_end_of_epoch();
  // Runs every action, validation and save that is pending or due, and finds out whether a stop has been requested.
  void run_pending();
  void run_action(Action action);
  Weights weights_to_validate(int64_t epoch) const;
  // A regular validation comes every `validate_every` steps or after an epoch. Any other is the one that ends a fit().
  void validate(bool is_regular);
  void end_epoch();
  void save();
  void save_best();
  void put_average_into_model(const Batches& for_statistics);
  void check_plateau() const;
  void check_progress(int64_t most_idle_windows) const;
  bool is_past_a_limit() const;
  void finish();

  BatchLoop& loop_;
  TrainerContext& context_ = loop_.context;
  TrainingProgress& progress_ = loop_.progress;
  PendingActions& pending_ = loop_.pending;
  FitState& state_;
  TrainerFiles& files_;

  Evaluator evaluator_{loop_};
  const Batches& batches_;
  const FitOptions& options_;
  std::optional<int64_t> epochs_ = options_.epochs || options_.max_steps ? options_.epochs : 1;

  std::optional<StopSignals> signals_;
  std::vector<EpochResult> results_;
  bool has_stopped_ = false;
  bool is_saved_ = false;
  // This is the count of applied steps at the last save, or at the start of this fit().
  int64_t steps_at_save_ = 0;
};

}  // namespace ampguard::internal
