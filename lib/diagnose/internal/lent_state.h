// While a LentState lives, a model has a recording's weights, frozen layers and modes. Afterwards it has its own again.
#pragma once

#include "ampguard/core/internal/snapshots.h"
#include "ampguard/diagnose/internal/recording_file.h"

namespace ampguard::internal {

class LentState {
 public:
  // Throws CheckpointError, and changes nothing, if the model's tensors are not the recording's. `changed` is as in
  // ReplayOptions.
  LentState(torch::nn::Module& model, const RecordingFile& file, const std::vector<std::string>& changed);

 private:
  void lend(const at::Tensor& tensor, const at::Tensor& values, bool takes_type);

  std::vector<std::function<void()>> undo_;
  ScopeGuard put_modes_back_;
  ScopeGuard put_back_;
};

}  // namespace ampguard::internal
