// A recorded failure is a window of a real run, which has to pass with the model as it is now.
// docs/library/failures.md shows how tools/new_case --from writes one.
//
//   AMPGUARD_CASE(failure) {
//     add_recorded_failure(failure, [](Replay& replay) {
//       Net model;
//       replay(model, [&](const Batch& batch) { return torch::mse_loss(model->forward(batch[0]), batch[1]); });
//     });
//   }
//
// Its data is the recording <name>.safetensors beside the case's file.
#pragma once

#include <filesystem>

#include "ampguard/diagnose/recording.h"
#include "harness/check.h"
#include "harness/judge.h"

namespace ampguard::harness {

class Replay {
 public:
  Replay(const Recording& recording, at::Device device) : recording_(recording), device_(device) {}

  at::Device device() const { return device_; }
  // Moves the model to the back end's device, and runs the recorded window on it.
  void operator()(ModuleRef model, const LossFunction& loss, const ReplayOptions& options = {});

  struct Outcome {
    std::string failure;  // This text is empty if the window passes.
    std::string exception;
    StepRecord step;
  };
  const std::vector<Outcome>& outcomes() const { return outcomes_; }

 private:
  const Recording& recording_;
  at::Device device_;
  std::vector<Outcome> outcomes_;
};

struct RecordedRun {
  std::filesystem::path file;
  std::function<void(Replay&)> name_the_model;
};

// The check is called "no_longer_fails".
Check& add_recorded_failure(Case& failure, std::function<void(Replay&)> name_the_model, Where where = Where::current());

// This function tells the case's recorded failure where its file is.
void attach_recording(Case& failure, const std::filesystem::path& case_file);

Judgement judge_recorded_failure(const Check& check, testing::BackendName backend);

}  // namespace ampguard::harness
