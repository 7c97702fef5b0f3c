#include "ampguard/train/internal/kept_checkpoints.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <climits>

#include "ampguard/core/internal/deferred.h"
#include "ampguard/distributed/internal/control_plane.h"
#include "ampguard/io/internal/atomic_file.h"
#include "ampguard/io/internal/safetensors_file.h"

namespace ampguard::internal {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStepMark = ".step-";
constexpr size_t kStepDigits = 6;

fs::path kept_name(const fs::path& latest, int64_t steps) {
  std::string digits = std::to_string(steps);
  digits.insert(0, kStepDigits - std::min(kStepDigits, digits.size()), '0');
  return latest.parent_path() / c10::str(latest.stem().string(), kStepMark, digits, latest.extension().string());
}

// A copy gets its name only once it is whole.
void link_or_copy(const fs::path& from, const fs::path& to) {
  if (link(from.c_str(), to.c_str()) == 0) return;
  const SafetensorsReader source(from);
  const AtomicFile copy(to);
  const uint64_t length = source.header_text().size();
  copy.write(&length, sizeof(length));
  copy.write(source.header_text().data(), length);
  source.for_each_block([&](const void* data, size_t bytes) { copy.write(data, bytes); });
  copy.commit();
  // A file system that has no hard links may have no modes either.
  std::error_code ignored;
  fs::permissions(to, fs::status(from).permissions(), ignored);
}

}  // namespace

std::optional<int64_t> steps_in_kept_name(const fs::path& latest, const fs::path& path) {
  const std::string name = path.filename().string();
  const size_t start = std::min(name.size(), latest.stem().string().size() + kStepMark.size());
  int64_t steps = 0;
  std::from_chars(name.data() + start, name.data() + name.size(), steps);
  return steps > 0 && path == kept_name(latest, steps) ? std::optional(steps) : std::nullopt;
}

std::map<int64_t, fs::path> KeptCheckpoints::list() const {
  std::map<int64_t, fs::path> files;
  for (const fs::path& path : fs::directory_iterator(latest_.parent_path())) {
    if (const std::optional<int64_t> steps = steps_in_kept_name(latest_, path)) files[*steps] = path;
  }
  return files;
}

// Only two numbers of the file are read, because its checksum would cost a pass over each kept file at each save. A run
// from a checkpoint of version 1 has no fingerprint.
bool KeptCheckpoints::is_own(const fs::path& path, int64_t steps) const {
  if (!fs::is_regular_file(fs::symlink_status(path)) || (progress_.fingerprint == 0 && !own_.contains(path)))
    return false;
  return !error_of([&] {
    const NamedTensors state = SafetensorsReader(path).tensors();
    TORCH_CHECK(fetched(state["position/run"]).item<int64_t>() == progress_.fingerprint &&
                fetched(state["position/applied_steps"]).item<int64_t>() == steps);
  });
}

bool KeptCheckpoints::is_linked_to_latest(const fs::path& path) const {
  std::error_code missing;
  return !fs::is_symlink(path) && fs::equivalent(path, latest_, missing);
}

void KeptCheckpoints::check() const {
  TORCH_CHECK_VALUE(kept_name(latest_, INT32_MAX).filename().string().size() <= NAME_MAX, "ampguard: the name of ",
                    latest_.string(), " is too long for keep_last to add the steps to it");
  const std::map<int64_t, fs::path> files = list();
  // A fresh start with the same seed has the same fingerprint, so that alone does not make a file this run's.
  const bool goes_on = own_.contains(latest_) ||
                       std::ranges::any_of(files, [&](const auto& file) { return own_.contains(file.second); });
  for (const auto& [steps, path] : files) {
    TORCH_CHECK_VALUE(goes_on && (steps <= progress_.applied_steps || is_own(path, steps) || is_linked_to_latest(path)),
                      "ampguard: ", path.string(),
                      " has a name that keep_last uses, but is not a checkpoint that this run has kept. To go on from "
                      "it, load it. Otherwise move it away, or choose another `save_to`.");
  }
}

void KeptCheckpoints::keep(int64_t count) {
  const int64_t now = progress_.applied_steps;
  if (now == 0 || !is_own(latest_, now)) return;
  const fs::path newest = kept_name(latest_, now);
  // A step can be saved twice, as at an epoch's end. The header has the checksum, so it shows whether the two differ.
  if (is_own(newest, now) && SafetensorsReader(newest).header_text() != SafetensorsReader(latest_).header_text())
    fs::remove(newest);
  if (!fs::exists(fs::symlink_status(newest))) {
    link_or_copy(latest_, newest);
    own_.insert(newest);
  } else if (!is_own(newest, now) && !is_linked_to_latest(newest)) {
    TORCH_WARN("ampguard: step ", now, " is saved but not kept, because ", newest.string(), " is not this run's");
  }

  // Files of later steps are from before the run went back, and stay until it gets there again.
  std::vector<fs::path> kept;
  for (const auto& [steps, path] : list()) {
    if (steps != now && is_linked_to_latest(path)) {
      fs::remove(path);
      TORCH_WARN("ampguard: ", path.string(), " has been removed, because it no longer held that step. It was a hard ",
                 "link to ", latest_.string(), ", which something has overwritten in place.");
    } else if (steps <= now && is_own(path, steps)) {
      kept.push_back(path);
    }
  }
  for (int64_t index = 0; index < std::ssize(kept) - count; ++index) {
    fs::remove(kept[index]);
    own_.erase(kept[index]);
  }
}

}  // namespace ampguard::internal
