// A Recording is the file of one failed window. It runs that window again, in any process and on any device.
//
//   const ampguard::Recording recording("failures/step-300.safetensors");
//   std::cout << recording.explain(model, loss).text << '\n';
//
// A Trainer with the option record_failures_to writes such files, and so does a FailureRecorder. The model is lent the
// recorded weights, buffers and modes for the length of a call, and is then as it was.
#pragma once

#include <filesystem>
#include <memory>

#include "ampguard/core/loss.h"
#include "ampguard/core/module_ref.h"
#include "ampguard/diagnose/diagnosis.h"

namespace ampguard {

namespace internal {
struct RecordingFile;
}

struct RecordingOptions {
  int64_t max_files = 10;                // The folder gets no more recordings once it holds this many, from any run.
  int64_t max_bytes = int64_t{2} << 30;  // A failure whose weights and batches take more than this is not recorded.
  // After it has written a recording, the run spends at most about this long on shrinking it. 0 turns that off.
  double shrink_seconds = 30;
};

// These options say how a mended model or recipe differs from the recorded one.
struct ReplayOptions {
  // These tensors, and all those of these modules, keep the model's own values, and may be new, gone or reshaped.
  std::vector<std::string> changed = {};
  std::optional<at::ScalarType> precision = std::nullopt;
  std::optional<double> scale = std::nullopt;
};

struct ReplayResult {
  std::optional<FailureKind> failure = std::nullopt;  // The window no longer fails if this is unset.
  std::string error = {};                             // For kException, this is the message.
  std::vector<std::optional<double>> losses = {};     // Each micro-batch has an entry, rank after rank.
  bool same_losses = false;                           // Every loss has the bits that it had in the run.
  // These are the window's mean gradients, unscaled and unclipped, over the micro-batches that could be used.
  NamedTensors gradients = NamedTensors();
  double grad_norm = 0;
};

class Recording {
 public:
  // Throws CheckpointError, with the cause, for a file that is damaged, newer than this release or no recording.
  explicit Recording(const std::filesystem::path& path);

  FailureKind failure() const;
  // The run has said this of the failure.
  const std::string& message() const;
  // Steps count from 1, and only applied ones count, so this is the number that the window's step would have had.
  int64_t step() const;
  double scale() const;
  // The micro-batches are on the CPU, rank after rank.
  std::vector<Batch> batches() const;

  // These three throw CheckpointError if the model's tensors differ from the recorded ones in names or shapes.
  ReplayResult replay(ModuleRef model, const LossFunction& loss, const ReplayOptions& options = {}) const;
  Diagnosis explain(ModuleRef model, const LossFunction& loss, const ReplayOptions& options = {}) const;
  // The result has only the micro-batches, rows and time steps without which the window would not fail at the same
  // operator. The call also throws if the window does not fail.
  Recording shrink(ModuleRef model, const LossFunction& loss, const ReplayOptions& options = {}) const;

  void save(const std::filesystem::path& path) const;

 private:
  std::shared_ptr<const internal::RecordingFile> file_;
};

// Returns true inside a loss function that is being run again for a recording or a diagnosis. Such a call should not
// change a counter, a metric or any other state that is not in the model's buffers.
bool is_replaying();

}  // namespace ampguard
