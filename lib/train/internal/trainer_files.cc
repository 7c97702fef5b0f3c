#include "ampguard/train/internal/trainer_files.h"

#include <unistd.h>

#include "ampguard/checkpoint/internal/entries.h"
#include "ampguard/io/internal/safetensors_file.h"
#include "ampguard/train/internal/kept_checkpoints.h"

namespace ampguard::internal {
namespace {

namespace fs = std::filesystem;

fs::path real_path(fs::path path) {
  // A link may lead to a file that is not there yet.
  constexpr int kMostLinks = 40;
  for (int links = 0; links < kMostLinks && fs::is_symlink(path); ++links)
    path = path.parent_path() / fs::read_symlink(path);
  return fs::weakly_canonical(fs::absolute(path));
}

// An empty file, as mkstemp() leaves it, holds nothing that could be lost.
bool holds_anything(const fs::path& path) { return fs::is_regular_file(path) && fs::file_size(path) > 0; }

}  // namespace

void TrainerFiles::save(const fs::path& path) {
  context_.check_ready_for("save");
  checkpoint_.save(path);
  own_.insert(real_path(path));
}

void TrainerFiles::save_latest(const FitOptions& options) {
  save(options.save_to);
  keep(options);
}

void TrainerFiles::keep(const FitOptions& options) {
  if (options.keep_last == 0) return;
  naming_the_file("keep the last checkpoints of", options.save_to, [&] {
    context_.control_plane.run_on_all(SyncPoint::kSave, [&] {
      if (context_.control_plane.rank() == 0)
        KeptCheckpoints(real_path(options.save_to), progress_, own_).keep(options.keep_last);
    });
  });
}

LoadReport TrainerFiles::load(const fs::path& path, const LoadOptions& options) {
  naming_the_file("load", path, [&] { context_.check_ready_for_a_load(); });
  LoadReport report = checkpoint_.load(path, options);
  own_.insert(real_path(path));
  return report;
}

bool TrainerFiles::exists(const fs::path& path) const {
  return context_.control_plane.exchange(SyncPoint::kFit, int{holds_anything(path)}).front() != 0;
}

bool TrainerFiles::is_new(const fs::path& path) const {
  return context_.control_plane.exchange(SyncPoint::kFit, int{holds_anything(path) && !own_.contains(real_path(path))})
             .front() != 0;
}

void TrainerFiles::check_path(const fs::path& path, const FitOptions& options, const BestSoFar& best) {
  const fs::path real = real_path(path);
  TORCH_CHECK_VALUE(path.has_filename() && (!fs::exists(real) || fs::is_regular_file(real)),
                    "ampguard: ", path.string(),
                    " is a folder or another thing that is not a file. Name a file, such as run.safetensors in it.");
  TORCH_CHECK_VALUE(fs::is_directory(real.parent_path()), "ampguard: there is no folder for ", path.string());
  TORCH_CHECK_VALUE(access(real.parent_path().c_str(), W_OK) == 0, "ampguard: the folder of ", path.string(),
                    " cannot be written to");
  TORCH_CHECK_VALUE(context_.options.log.empty() || real != real_path(context_.options.log),
                    "ampguard: ", path.string(), " is also the log");
  if (!holds_anything(real) || own_.contains(real)) return;
  // A resumed run has not loaded its best file, but an earlier job of it has written that.
  const bool is_of_this_run = &path == &options.save_best_to && progress_.was_loaded && !error_of([&] {
    const NamedTensors state = open_state(path).tensors;
    const StateReader in(state, "it");
    TORCH_CHECK(in.tensor("position/run").item<int64_t>() == progress_.fingerprint);
    in_best_file_.emplace(options.monitor).load_state_dict(in.in("best").tensors());
    // A run from a checkpoint of version 1 has no fingerprint, and is recognized by its results.
    const ValidationResult theirs = in_best_file_->best().value_or(ValidationResult());
    TORCH_CHECK(progress_.fingerprint != 0 || theirs.applied_steps >= progress_.applied_steps ||
                (best.best() && best.best()->metrics == theirs.metrics));
    best_path_ = real;
  });
  TORCH_CHECK_VALUE(
      is_of_this_run, "ampguard: ", path.string(),
      " is there already, and this run has neither loaded nor written it. To go on from `save_to`, set the "
      "option `resume`. To start afresh, remove that file or choose another path.");
}

void TrainerFiles::check_kept_names(const FitOptions& options) {
  const fs::path latest = real_path(options.save_to);
  for (const fs::path& other : {options.save_best_to, context_.options.log}) {
    TORCH_CHECK_VALUE(other.empty() || !steps_in_kept_name(latest, real_path(other)), "ampguard: ", other.string(),
                      " has a name that keep_last uses, so it cannot be save_best_to or the log");
  }
  TORCH_CHECK_VALUE(!steps_in_kept_name(latest.parent_path() / options.save_to.filename(), latest),
                    "ampguard: ", options.save_to.string(), " is a symbolic link to a kept checkpoint, which a save ",
                    "would overwrite. To go back to that checkpoint, make a hard link or a copy.");
  KeptCheckpoints(latest, progress_, own_).check();
}

void TrainerFiles::check(const FitOptions& options, const BestSoFar& best) {
  if (options.save_to.empty() && options.save_best_to.empty()) return;
  context_.control_plane.run_on_all(SyncPoint::kFit, [&] {
    if (context_.control_plane.rank() > 0) return;
    TORCH_CHECK_VALUE(options.save_to.empty() || options.save_best_to.empty() ||
                          real_path(options.save_to) != real_path(options.save_best_to),
                      "ampguard: save_to and save_best_to are the same file");
    if (options.save_best_to.empty() || real_path(options.save_best_to) != best_path_) in_best_file_.reset();
    for (const fs::path* path : {&options.save_to, &options.save_best_to}) {
      if (!path->empty()) check_path(*path, options, best);
    }
    if (options.keep_last > 0) check_kept_names(options);
  });
  // This trial save lets a part refuse before the training that would otherwise be lost.
  NamedTensors unwritten;
  Entries(checkpoint_).save(StateWriter(unwritten, context_.control_plane.rank()));
}

bool TrainerFiles::best_file_is_better_than(const ValidationResult& result) const {
  const bool is_better = in_best_file_ && in_best_file_->best() && !BestSoFar(*in_best_file_).note(result);
  return context_.control_plane.on_any_rank(SyncPoint::kSave, is_better);
}

}  // namespace ampguard::internal
