// One call of fit(): takes a run through its epochs, validates it, saves it, and ends it.
#pragma once

#include "ampguard/optim/plateau.h"
#include "ampguard/train/internal/batch_loop.h"

namespace ampguard::internal {

class EpochLoop {
 public:
  // Collective. Throws for options that do not go together.
  EpochLoop(Run& run, BatchLoop& loop, const Batches& batches, const FitOptions& options);
  std::vector<EpochResult> fit();

 private:
  void check_options();
  void check_same_batches(int64_t found, int64_t rows);
  // False if the run ends with the epoch still open.
  bool go_through();
  EpochResult end_epoch();
  // Does what is due, and finds out whether the run ends here.
  void after_batch();
  Weights weights_to_validate(int64_t epoch) const;
  void validate();
  void finish_validation();
  void save();
  void check_progress(const EpochResult& last) const;
  void finish();

  Run& run_;
  BatchLoop& loop_;
  const Batches& batches_;
  const FitOptions& options_;
  std::optional<int64_t> epochs_;
  ReduceOnPlateau* plateau_;
  bool is_ending_ = false;

  struct Place {
    int64_t applied_steps;
    int64_t batches;
    int64_t epoch;
    int64_t validated_at;
    bool operator==(const Place&) const = default;
  };
  Place place() const;
  std::optional<Place> saved_at_;
  int64_t steps_at_save_ = 0;  // or at the start
};

}  // namespace ampguard::internal
