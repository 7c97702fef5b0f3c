#include "ampguard/diagnose/internal/failure_folder.h"

#include <torch/version.h>
#include <unistd.h>

#include "ampguard/diagnose/internal/shrinker.h"

namespace ampguard::internal {
namespace {

namespace fs = std::filesystem;

constexpr const char* kRecordingStart = "step-";
constexpr const char* kRecordingExtension = ".safetensors";

int64_t recordings_in(const fs::path& folder) {
  std::error_code is_missing;
  return std::ranges::count_if(fs::directory_iterator(folder, is_missing), [](const fs::directory_entry& entry) {
    return entry.path().filename().string().starts_with(kRecordingStart) &&
           entry.path().extension() == kRecordingExtension;
  });
}

}  // namespace

FailureFolder::FailureFolder(const fs::path& folder, const RecordingOptions& options) : options_(options) {
  TORCH_CHECK_VALUE(!folder.empty(), "ampguard: the folder for recordings has no name");
  check_at_least("recording.max_files", options.max_files, 1);
  check_at_least("recording.max_bytes", options.max_bytes, 1);
  check_non_negative("recording.shrink_seconds", options.shrink_seconds);
  folder_ = fs::absolute(folder);
}

void FailureFolder::warn_unless_writable(const torch::nn::Module& model) const {
  std::error_code ignored;
  fs::path nearest = folder_;
  while (!fs::exists(nearest, ignored) && nearest.has_relative_path()) nearest = nearest.parent_path();
  const bool is_writable = fs::is_directory(nearest, ignored) && access(nearest.c_str(), W_OK) == 0;
  const std::string obstacle = is_writable ? obstacle_to(bytes_of(model.parameters()))
                                           : nearest.string() + " is not a folder that can be written";
  if (obstacle.empty()) return;
  TORCH_WARN("ampguard: no failure can be recorded now, because ", obstacle);
}

std::string FailureFolder::obstacle_to(int64_t bytes) const {
  if (bytes > options_.max_bytes) {
    return c10::str("it would take at least ", bytes, " bytes, and recording.max_bytes is ", options_.max_bytes);
  }
  int64_t files = 0;
  if (const std::exception_ptr error = error_of([&] { files = recordings_in(folder_); })) return text_of_error(error);
  if (files < options_.max_files) return "";
  return c10::str(folder_.string(), " already holds ", files, " recordings, and recording.max_files is ",
                  options_.max_files);
}

fs::path FailureFolder::new_path(int64_t step) const {
  const std::string stem = key_of(kRecordingStart, step);
  fs::path path = folder_ / (stem + kRecordingExtension);
  for (size_t number = 2; fs::exists(path); ++number)
    path = folder_ / (key_of(stem + "-", number) + kRecordingExtension);
  return path;
}

bool FailureFolder::add_replay(const ReplaySubject& subject, RecordingFile& file) const {
  const auto within = [&, now = std::chrono::steady_clock::now()](double seconds) {
    // A day is as good as no limit, and cannot overflow the clock.
    const std::chrono::duration<double> allowed(std::min(seconds, 86400.0));
    ReplaySubject limited = subject;
    limited.deadline = now + std::chrono::duration_cast<Deadline::duration>(allowed);
    return limited;
  };
  // The run and its other ranks are waiting, so even the first replay has a limit.
  constexpr double kLeastSecondsToExplain = 60;
  const Examination explained =
      examine(within(std::max(options_.shrink_seconds, kLeastSecondsToExplain)), file.window, Scrutiny::kExplain);
  if (!explained.result.failure || explained.is_out_of_memory) return false;
  // An exception that the run has not had comes from the replay itself, as when the loss function needs another rank.
  if (explained.result.failure == FailureKind::kException && file.window.failure != FailureKind::kException)
    return false;
  file.explanation = explained.diagnosis.text;
  const RecordedWindow without_draws = file.window;
  for (size_t index = 0; index < explained.played.size(); ++index)
    file.window.batches[index].draws = explained.played[index].draws;
  if (options_.shrink_seconds > 0) file.shrunk = shrink_window(within(options_.shrink_seconds), file.window, explained);
  if (file.bytes() > options_.max_bytes) file.window = without_draws;
  return file.bytes() <= options_.max_bytes;
}

void FailureFolder::record(const ReplaySubject& subject, RecordingFile file, RecordedFailure& failure) const {
  file.step = failure.step;
  file.message = failure.message;
  const std::exception_ptr error = error_of([&] {
    failure.why_no_file = obstacle_to(file.bytes());
    if (!failure.why_no_file.empty()) return;
    fs::create_directories(folder_);
    const fs::path path = new_path(failure.step);
    file.write(path);
    failure.file = path;
    if (add_replay(subject, file)) file.write(path);
  });
  if (error && failure.file.empty()) failure.why_no_file = text_of_error(error);
}

void FailureFolder::warn_of(const RecordedFailure& failure) {
  const std::string lead = c10::str("ampguard: step ", failure.step, " has failed (", failure.message, "). ");
  if (!failure.file.empty()) {
    TORCH_WARN(lead, "It is recorded in ", failure.file.string());
  } else if (std::exchange(last_reason_, failure.why_no_file) != failure.why_no_file) {
    TORCH_WARN(lead, "It is not recorded: ", failure.why_no_file);
  }
}

NamedTensors settings_of(OptimizerAdapter& adapter) {
  NamedTensors settings;
  const StateWriter out(settings);
  const torch::optim::Optimizer& optimizer = adapter.optimizer();
  out.add_text("libtorch", TORCH_VERSION);
  out.add_text("optimizer", c10::demangle(typeid(optimizer).name()));
  for (const auto& [name, value] : adapter.options_of(std::nullopt)) out.in("optimizer").add(name, value);
  for (size_t group = 0; group < optimizer.param_groups().size(); ++group) {
    for (const auto& [name, value] : adapter.options_of(group)) out.in(key_of("group/", group)).add(name, value);
  }
  return settings;
}

void note_skipped_step(const StepResult& step, RecordedWindow& window) {
  const kernels::Decision decision = decision_of(step).read();
  const double largest_norm = std::sqrt(std::numeric_limits<float>::max());
  window.scale = window.recorded_scale = decision.scale;
  window.failure.reset();
  if (decision.outcome == kernels::Outcome::kSpike) {
    window.failure = FailureKind::kSpike;
    window.loss_limit = decision.loss_limit;
    window.norm_limit = decision.norm_limit;
  } else if (is_finite(decision.norm) && decision.norm > largest_norm) {
    // The gradients are finite, but too large to square.
    window.failure = FailureKind::kSpike;
    window.norm_limit = largest_norm;
  } else if (step.stalled()) {
    window.failure = FailureKind::kStall;
    window.overflow_fails = decision.non_finite_loss == 0;
  } else if (decision.scale <= 1) {
    window.failure = FailureKind::kNonFiniteGradient;
  }
}

}  // namespace ampguard::internal
