// Derive a module from this as well to have it treated as LibTorch's BatchNorm is: by cast_weights(), by
// refresh_batch_norm(), and by the Trainer's check of the statistics. Its buffers need BatchNorm's names.
#pragma once

#include <torch/nn/options/batchnorm.h>

namespace ampguard {

class BatchNormLike {
 public:
  virtual ~BatchNormLike() = default;
  // The layer has to follow a change of their momentum.
  virtual torch::nn::BatchNormOptions& batch_norm_options() = 0;
};

}  // namespace ampguard
