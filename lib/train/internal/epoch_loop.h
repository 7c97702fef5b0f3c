// Takes a run through its epochs for fit(): it validates the run, saves it, and ends it.
#pragma once

#include "ampguard/train/internal/data_cursor.h"
#include "ampguard/train/internal/evaluator.h"
#include "ampguard/train/internal/run_files.h"

namespace ampguard::internal {

// What fit() keeps from one call to the next.
struct FitState {
  DataCursor data;
  BestSoFar best = BestSoFar();
  // It does not count the validation with which a fit() ends, or a pause would change when the patience runs out.
  BestSoFar patience = BestSoFar();
  std::atomic<bool> is_told_to_stop = false;
};

class EpochLoop {
 public:
  // Collective. Throws for options that do not go together.
  EpochLoop(Setup& setup, BatchLoop& loop, FitState& state, RunFiles& files, Reporter& reporter, const Batches& batches,
            const FitOptions& options);
  std::vector<EpochResult> fit();

 private:
  void check_options() const;
  void refuse_to_do_nothing() const;
  bool has_epochs_left() const { return !epochs_ || loop_.epoch.number() < *epochs_; }
  bool is_at_a_limit_of_steps() const;
  // It is false if the run ends with the epoch still open.
  bool go_through();
  void queue_end_of_epoch();
  // It does all that is pending or due, and finds out whether the run has been told to stop.
  void catch_up();
  void run(Action action);
  Weights weights_to_validate(int64_t epoch) const;
  void validate(bool is_regular);
  void end_epoch();
  void save();
  void save_best();
  void put_average_into_model(const Batches& for_statistics);
  void check_plateau() const;
  void check_progress(int64_t most_idle_windows) const;
  bool is_past_a_limit() const;
  void finish();

  Setup& setup_;
  BatchLoop& loop_;
  Position& position_ = loop_.position;
  PendingActions& pending_ = loop_.pending;
  FitState& state_;
  RunFiles& files_;
  Reporter& reporter_;
  Evaluator evaluator_{setup_, loop_};
  const Batches& batches_;
  const FitOptions& options_;
  std::optional<int64_t> epochs_ = options_.epochs || options_.max_steps ? options_.epochs : 1;

  std::vector<EpochResult> results_;
  bool has_stopped_ = false;
  bool is_saved_ = false;
  int64_t steps_at_save_ = 0;  // or at the start
};

}  // namespace ampguard::internal
