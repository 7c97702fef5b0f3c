// What decides whether a forward pass counts: its loss, and BatchNorm's running variances.
#pragma once

#include "ampguard/core/internal/snapshots.h"

namespace ampguard::internal {

struct ForwardCheck {
  double loss = 0;
  bool has_spoiled_statistics = false;
};

// `before` is from before the pass. Both answers reach the host in one wait.
ForwardCheck check_forward(const at::Tensor& loss, torch::nn::Module& model, const BufferSnapshot& before);

}  // namespace ampguard::internal
