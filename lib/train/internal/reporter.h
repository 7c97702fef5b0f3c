// Shows a Trainer's progress: a bar on a terminal, and a JSON Lines log.
#pragma once

#include <chrono>
#include <fstream>
#include <optional>
#include <string>

#include "ampguard/diagnose/internal/failure_folder.h"
#include "ampguard/train/trainer.h"

namespace ampguard::internal {

class Reporter {
 public:
  // The constructor throws if the log cannot be opened.
  explicit Reporter(const TrainerOptions& options);

  void begin_epoch(std::optional<int64_t> epochs, std::optional<int64_t> max_steps, std::optional<int64_t> batches);
  void batch(const BatchResult& result, const EpochResult& so_far);
  // `failure` is unset for a step that was applied or has only overflowed, as far as is known.
  void step(const StepResult& step, int64_t epoch, std::optional<FailureKind> failure);
  void failure(const RecordedFailure& failure);
  void validation(const ValidationResult& result);
  void end_epoch(const EpochResult& result);

 private:
  void log(const std::string& line);
  void draw(const EpochResult& so_far, bool ends_epoch);

  std::ofstream log_;
  bool on_terminal_ = false;
  bool in_epoch_ = false;
  std::optional<int64_t> epochs_;
  std::optional<int64_t> max_steps_;
  int64_t steps_ = 0;
  std::optional<int64_t> batches_;
  std::optional<double> loss_;
  double scale_ = 1;
  std::chrono::steady_clock::time_point last_drawn_;
};

}  // namespace ampguard::internal
