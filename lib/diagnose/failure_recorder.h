// A FailureRecorder does for a loop of your own what the option record_failures_to does for a Trainer.
//
//   ampguard::FailureRecorder recorder(model, optimizer, loss, "failures", {.precision = torch::kHalf});
//   for (const ampguard::Batch& batch : batches) {
//     ampguard::FailureGuard guard(recorder, batch);
//     scaler.scale(guard.loss()).backward();
//     scaler.step(optimizer);
//     scaler.update();
//   }
//
// A window is the guards between two steps of the optimizer. The recorder only watches: it skips nothing, and throws
// nothing for a failure. On a GPU it reads a result only after the next pass has been queued, so the device never
// idles.
#pragma once

#include "ampguard/diagnose/diagnoser.h"
#include "ampguard/diagnose/recording.h"

namespace ampguard {

struct FailureRecorderOptions {
  at::ScalarType precision = at::kFloat;  // The loss function runs under an Autocast of this type.
  RecordingOptions recording = {};
  int64_t applied_steps = 0;  // A resumed loop says here how far it has come, for the names of the files.
};

class FailureRecorder {
 public:
  // `model` and `optimizer` must outlive the recorder.
  FailureRecorder(ModuleRef model, torch::optim::Optimizer& optimizer, LossFunction loss,
                  const std::filesystem::path& folder, const FailureRecorderOptions& options = {});
  // The destructor records a failure of the last step, if that has not been read yet.
  ~FailureRecorder();
  FailureRecorder(const FailureRecorder&) = delete;
  FailureRecorder& operator=(const FailureRecorder&) = delete;

  // Returns the recordings so far. The call waits for the last step.
  const std::vector<std::filesystem::path>& files();

 private:
  friend class FailureGuard;
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

// A FailureGuard surrounds the work on one micro-batch, whose backward pass has to come before the next guard. An
// exception that ends its scope before the step is recorded.
class FailureGuard {
 public:
  // `batch` must outlive the guard.
  FailureGuard(FailureRecorder& recorder, const Batch& batch);
  FailureGuard(FailureRecorder& recorder, Batch&& batch) = delete;
  ~FailureGuard();
  FailureGuard(const FailureGuard&) = delete;
  FailureGuard& operator=(const FailureGuard&) = delete;

  // Runs the loss function on the batch, and returns the mean loss, which is undefined if the batch has none.
  at::Tensor loss();

 private:
  FailureRecorder::Impl& recorder_;
  const Batch& batch_;
  int exceptions_at_start_ = std::uncaught_exceptions();
  bool has_run_ = false;
};

}  // namespace ampguard
