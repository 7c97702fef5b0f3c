// A FailureFolder writes recordings within the caps. Whatever goes wrong in here costs the recording, and not the run.
#pragma once

#include "ampguard/diagnose/internal/examination.h"
#include "ampguard/diagnose/internal/recording_file.h"
#include "ampguard/optim/internal/optimizer_adapter.h"
#include "ampguard/optim/step_result.h"

namespace ampguard::internal {

struct RecordedFailure {
  FailureKind kind = FailureKind::kException;
  int64_t step = 0;
  std::string message;
  std::filesystem::path file = {};  // This is empty if there is no recording, and `why_no_file` then says why.
  std::string why_no_file = {};
};

class FailureFolder {
 public:
  // The constructor throws for options that are out of range. It creates nothing.
  FailureFolder(const std::filesystem::path& folder, const RecordingOptions& options);

  // A folder that cannot be written, or a model that is too large, should be known before the night.
  void warn_unless_writable(const torch::nn::Module& model) const;
  // Returns why a recording of at least this size would not be written, or "".
  std::string obstacle_to(int64_t bytes) const;

  // Writes the file, and then again with what a replay has added, so that a replay that goes badly loses nothing. The
  // model has to have the file's weights.
  void record(const ReplaySubject& subject, RecordingFile file, RecordedFailure& failure) const;
  // The same reason for having no recording is given only once.
  void warn_of(const RecordedFailure& failure);

 private:
  std::filesystem::path new_path(int64_t step) const;
  bool add_replay(const ReplaySubject& subject, RecordingFile& file) const;

  std::filesystem::path folder_;
  RecordingOptions options_;
  std::string last_reason_;
};

// Returns the optimizer's options, for RecordingFile::settings.
NamedTensors settings_of(OptimizerAdapter& adapter);

// Fills in the window's scale, limits and failure from a step that was skipped. The failure stays unset for an overflow
// at a scale above 1, which only a replay can judge.
void note_skipped_step(const StepResult& step, RecordedWindow& window);

}  // namespace ampguard::internal
