// What the library has to know about particular kinds of module.
#pragma once

#include <torch/nn/module.h>
#include <torch/nn/options/batchnorm.h>

#include <vector>

#include "ampguard/core/types.h"

namespace ampguard::internal {

// `model` and everything under it, parents first. Unlike Module::modules(), it takes a model on the stack.
std::vector<torch::nn::Module*> all_modules(torch::nn::Module& model);

// Parameters, then buffers, as in Python's state_dict().
NamedTensors named_state(const torch::nn::Module& model);

// The first CUDA device that one of `tensors` is on, or else the CPU.
at::Device device_among(const Tensors& tensors);

// Null unless `module` is a BatchNorm1d, 2d or 3d, or BatchNormLike.
torch::nn::BatchNormOptions* batch_norm_options(torch::nn::Module& module);

// Of every BatchNorm that keeps one.
Tensors running_variances(torch::nn::Module& model);

// Puts each RNN's weights back into cuDNN's layout, after their storage was replaced.
void flatten_rnns(torch::nn::Module& model);

}  // namespace ampguard::internal
