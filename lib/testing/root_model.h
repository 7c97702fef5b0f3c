// The tests of recordings share this model, which has BatchNorm and dropout, and takes a root that may be one of 0.
#pragma once

#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>

#include <filesystem>
#include <set>

#include "ampguard/ampguard.h"

namespace ampguard::testing {

struct RootModel : torch::nn::Module {
  explicit RootModel(at::Device device, const std::shared_ptr<Ranks>& ranks = nullptr)
      : norm(register_module("norm", SyncBatchNorm(torch::nn::BatchNormOptions(4), ranks))) {
    to(device);
  }

  // A batch is rows, a factor under each row's root, and a factor on each row's loss.
  at::Tensor loss(const Batch& batch) {
    const Gathered whole(*this);
    const at::Tensor outputs = head(dropout(norm(layer(batch[0])))).squeeze(1);
    return ((((outputs.square() + 1) * batch[1]) + epsilon).sqrt() * batch[2]).mean();
  }
  LossFunction loss_function() {
    return [this](const Batch& batch) { return loss(batch); };
  }

  static Batch batch(at::Device device, double under_the_root = 1, double on_the_loss = 1) {
    Batch made = {torch::randn({6, 3}), torch::ones({6}), torch::ones({6})};
    made[1][4] = under_the_root;
    made[2][4] = on_the_loss;
    for (at::Tensor& tensor : made) tensor = tensor.to(device);
    return made;
  }

  double epsilon = 0;
  torch::nn::Linear layer = register_module("layer", torch::nn::Linear(3, 4));
  SyncBatchNorm norm;
  torch::nn::Dropout dropout = register_module("dropout", torch::nn::Dropout(0.3));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(4, 1));
};

inline std::set<std::string> files_in(const std::filesystem::path& folder) {
  std::set<std::string> names;
  std::error_code is_missing;
  for (const auto& entry : std::filesystem::directory_iterator(folder, is_missing))
    names.insert(entry.path().filename());
  return names;
}

}  // namespace ampguard::testing
