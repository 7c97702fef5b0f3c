// This model is one weight, which starts at 0 and trains at rate 1. Its gradient is the batch's first number.
#pragma once

#include <torch/nn/module.h>
#include <torch/types.h>

#include "ampguard/ampguard.h"

namespace ampguard::testing {

struct Slope : torch::nn::Module {
  explicit Slope(at::Device device) : weight(register_parameter("weight", torch::zeros({1}, device))) {}

  static std::vector<Batch> batches(size_t count, int64_t rows = 1) {
    return std::vector<Batch>(count, Batch{torch::ones({rows})});
  }
  at::Tensor loss(const Batch& batch) const { return weight.sum() * batch[0][0].item<double>(); }
  LossFunction loss_function() const {
    return [this](const Batch& batch) { return loss(batch); };
  }
  double value() const { return weight.item<double>(); }

  at::Tensor weight;
  SGD optimizer{named_parameters(), {.lr = 1}};
};

}  // namespace ampguard::testing
