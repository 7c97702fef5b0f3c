// A module that also derives from BatchNormLike is treated as LibTorch's BatchNorm is: by cast_weights(), by
// refresh_batch_norm(), and by the Trainer's check of the statistics. Its buffers must have BatchNorm's names.
#pragma once

#include <torch/nn/options/batchnorm.h>

namespace ampguard {

class BatchNormLike {
 public:
  virtual ~BatchNormLike() = default;
  // The library may change the momentum in these options, and the layer has to follow that change.
  virtual torch::nn::BatchNormOptions& batch_norm_options() = 0;
};

}  // namespace ampguard
