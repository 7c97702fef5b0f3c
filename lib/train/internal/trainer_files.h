// Saves and loads a Trainer's checkpoints, and keeps fit() from overwriting a file that this run has neither loaded nor
// written. All ranks call each method together, and what rank 0 finds on the disk holds for all.
#pragma once

#include <set>

#include "ampguard/train/internal/progress.h"
#include "ampguard/train/internal/trainer_context.h"

namespace ampguard::internal {

class TrainerFiles {
 public:
  TrainerFiles(TrainerContext& context, const Checkpoint& checkpoint, const TrainingProgress& progress)
      : context_(context), checkpoint_(checkpoint), progress_(progress) {}

  void save(const std::filesystem::path& path);
  // save_latest() writes `save_to` and then calls keep(), which does what `keep_last` asks for.
  void save_latest(const FitOptions& options);
  void keep(const FitOptions& options);
  LoadReport load(const std::filesystem::path& path, const LoadOptions& options);
  // exists() tells whether a file is there, and is_new() whether one is that this Trainer has neither loaded nor
  // written.
  bool exists(const std::filesystem::path& path) const;
  bool is_new(const std::filesystem::path& path) const;

  // Throws unless fit() can write all of its files without overwriting another run's.
  void check(const FitOptions& options, const BestSoFar& best);
  // A job that was killed may have left a better result in `save_best_to` than any that its last checkpoint knows of.
  bool best_file_is_better_than(const ValidationResult& result) const;

 private:
  void check_path(const std::filesystem::path& path, const FitOptions& options, const BestSoFar& best);
  void check_kept_names(const FitOptions& options);

  TrainerContext& context_;
  const Checkpoint& checkpoint_;
  const TrainingProgress& progress_;
  std::set<std::filesystem::path> own_;
  std::filesystem::path best_path_;
  std::optional<BestSoFar> in_best_file_;
};

}  // namespace ampguard::internal
