// The files of a run. fit() overwrites none that the run has neither loaded nor written.
#pragma once

#include <set>

#include "ampguard/train/internal/progress.h"
#include "ampguard/train/internal/setup.h"

namespace ampguard::internal {

class RunFiles {
 public:
  RunFiles(Setup& setup, const Checkpoint& checkpoint, const Position& position)
      : setup_(setup), checkpoint_(checkpoint), position_(position) {}

  // These four are collective.
  void save(const std::filesystem::path& path);
  LoadReport load(const std::filesystem::path& path, const LoadOptions& options);
  // Whether rank 0 finds a file there, and whether that is one which this Trainer has not met yet.
  bool exists(const std::filesystem::path& path) const;
  bool is_new(const std::filesystem::path& path) const;

  // Collective. It throws unless fit() can write both of its files, and loses nothing by that.
  void check(const FitOptions& options, const BestSoFar& best);
  // A job that was killed may have left a better result in `save_best_to` than any that its last checkpoint knows of.
  bool best_file_is_better_than(const ValidationResult& result) const;

 private:
  void check_path(const std::filesystem::path& path, const FitOptions& options, const BestSoFar& best);

  Setup& setup_;
  const Checkpoint& checkpoint_;
  const Position& position_;
  std::set<std::filesystem::path> own_;
  std::filesystem::path best_path_;
  std::optional<BestSoFar> in_best_file_;
};

}  // namespace ampguard::internal
