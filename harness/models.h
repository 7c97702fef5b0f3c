// This header has small models, and batches that script what they do.
//
//   Scripted model(run, {0, 0});
//   train(run, model, optimizer, {gradient({3, 4}), no_loss(), gradient({INFINITY, 1})});
#pragma once

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include "harness/run.h"

namespace ampguard::harness {

// This batch gives a Scripted model a loss of 1, as the mean over `count` rows, and this gradient before scaling.
Batch gradient(const Values& values, int64_t count = 1);
Batch no_loss();
Batch nan_loss();

// This model has one parameter, `w`. Its gradient is what the batch says, times the loss scale and rounded to the
// parameter's type.
struct Scripted : torch::nn::Module {
  Scripted(const Run& run, const Values& initial, at::ScalarType type = at::kFloat);

  at::Tensor loss(const Values& gradient) const;
  // The loss function takes the batches above, and must not outlive the model.
  LossFunction loss_function() const;

  at::Tensor w;
};

// This layer computes y = weight * x, on a column of inputs.
torch::nn::Linear scalar_layer(const Run& run, double weight);
// This layer has one channel and LibTorch's defaults: momentum 0.1, mean 0 and variance 1.
torch::nn::BatchNorm1d batch_norm_layer(const Run& run);
at::Tensor column(const Run& run, const Values& values);

}  // namespace ampguard::harness
