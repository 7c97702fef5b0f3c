// The weights that Lightning's StochasticWeightAveraging callback keeps, for a model with no BatchNorm.
#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <optional>

#include "ampguard/testing/tensors.h"

namespace ampguard::upstream {

class LightningSwa {
 public:
  // `first_epoch`, counted from 0, is the first whose final weights are averaged.
  LightningSwa(torch::nn::Module& model, int64_t first_epoch)
      : model_(model), start_(first_epoch + 1), average_(testing::copies_of(model.named_parameters())) {}

  // It averages when the next epoch begins, so the weights of a run's last epoch never count.
  void begin_epoch(int64_t epoch) {
    if (epoch < start_) return;
    if (epoch == start_) count_ = 0;
    TORCH_CHECK(count_.has_value(), "the callback has no attribute 'n_averaged'");
    const double share = 1 / static_cast<double>(++count_.value());
    for (const auto& item : model_.named_parameters()) average_[item.key()].lerp_(item->detach(), share);
  }

  void end_training() { testing::load_into(model_, average_); }

 private:
  torch::nn::Module& model_;
  int64_t start_;
  NamedTensors average_;
  std::optional<int64_t> count_;
};

}  // namespace ampguard::upstream
