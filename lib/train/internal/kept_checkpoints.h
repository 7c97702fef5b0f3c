// Keeps the last few checkpoints beside `save_to`, as run.step-000500.safetensors beside run.safetensors. All that it
// knows of earlier jobs is on the disk, so it takes up the work of one that was killed at any point.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <set>

#include "ampguard/train/internal/progress.h"

namespace ampguard::internal {

// Returns the steps in the name of `path`, if that is a name under which `latest` would be kept.
std::optional<int64_t> steps_in_kept_name(const std::filesystem::path& latest, const std::filesystem::path& path);

class KeptCheckpoints {
 public:
  // `latest` has no symbolic link in it. `own` lists the files that this Trainer has loaded or written.
  KeptCheckpoints(std::filesystem::path latest, const TrainingProgress& progress, std::set<std::filesystem::path>& own)
      : latest_(std::move(latest)), progress_(progress), own_(own) {}

  // Throws if a file that is not this run's is in the way, or could later be taken for this run's.
  void check() const;
  // If `latest` holds the run's present step, this keeps it, and removes all but the last `count` up to that step.
  void keep(int64_t count);

 private:
  std::map<int64_t, std::filesystem::path> list() const;
  bool is_own(const std::filesystem::path& path, int64_t steps) const;
  bool is_linked_to_latest(const std::filesystem::path& path) const;

  std::filesystem::path latest_;
  const TrainingProgress& progress_;
  std::set<std::filesystem::path>& own_;
};

}  // namespace ampguard::internal
