// This header models Lightning's StochasticWeightAveraging callback: its learning rate, and the weights that it keeps.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <optional>

#include "ampguard/testing/tensors.h"

namespace ampguard::upstream {

// The rate falls along half a cosine, and takes the callback's default of 10 epochs to get from `from` to `to`.
inline void anneal_for_swa(torch::optim::Optimizer& optimizer, double from, double to, int64_t epochs_averaged) {
  const double share = (1 - std::cos(std::numbers::pi * std::max<int64_t>(epochs_averaged, 0) / 10)) / 2;
  optimizer.param_groups().front().options().set_lr(std::lerp(from, to, share));
}

// `count` is how many sets of weights the average holds afterwards.
inline void add_to_average(NamedTensors& average, const NamedTensors& weights, int64_t count) {
  for (const auto& item : weights) average[item.key()].lerp_(item->detach(), 1.0 / count);
}

// This class keeps the average of a model with no BatchNorm.
class LightningSwa {
 public:
  // `first_epoch`, counted from 0, is the first whose final weights are averaged.
  LightningSwa(torch::nn::Module& model, int64_t first_epoch)
      : model_(model), start_(first_epoch + 1), average_(testing::copies_of(model.named_parameters())) {}

  // The callback averages when the next epoch begins, so the weights of a run's last epoch never count.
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
