// Queries about a model's submodules and an optimizer's parameters.
#pragma once

#include <torch/nn/module.h>
#include <torch/nn/options/batchnorm.h>
#include <torch/optim/optimizer.h>

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ampguard/core/internal/libtorch_private.h"

namespace ampguard::internal {

// all_modules() lists `model` and its submodules, parents first. Unlike Module::modules(), it takes one on the stack.
std::vector<torch::nn::Module*> all_modules(torch::nn::Module& model);

// The parameters come first and then the buffers, as in Python's state_dict().
NamedTensors named_state(const torch::nn::Module& model);

// The result is the first CUDA device that one of `tensors` is on, or else the CPU.
at::Device device_among(const Tensors& tensors);

// The result is null unless `module` is a BatchNorm1d, 2d or 3d, or BatchNormLike.
torch::nn::BatchNormOptions* batch_norm_options(torch::nn::Module& module);

Tensors running_variances(torch::nn::Module& model);

// flatten_rnns() puts each RNN's weights back into cuDNN's layout, after their storage was replaced.
void flatten_rnns(torch::nn::Module& model);

// distinct() returns each of `tensors` once, and leaves out those that are among `others`.
inline Tensors distinct(Tensors tensors, const Tensors& others = {}) {
  std::unordered_set<const void*> seen;
  for (const at::Tensor& other : others) seen.insert(identity_of(other));
  std::erase_if(tensors, [&](const at::Tensor& tensor) { return !seen.insert(identity_of(tensor)).second; });
  return tensors;
}

inline Tensors parameters_of(const torch::optim::Optimizer& optimizer) {
  Tensors all;
  for (const auto& group : optimizer.param_groups())
    all.insert(all.end(), group.params().begin(), group.params().end());
  return distinct(std::move(all));
}

// An optimizer may also train tensors that are not the model's, such as a loss's temperature.
inline Tensors parameters_outside(const torch::nn::Module& model, const torch::optim::Optimizer& optimizer) {
  return distinct(parameters_of(optimizer), model.parameters());
}

// names_in() maps each parameter's identity_of() to its first name.
inline std::unordered_map<const void*, std::string> names_in(const torch::nn::Module& model) {
  std::unordered_map<const void*, std::string> names;
  for (const auto& item : model.named_parameters()) names.emplace(identity_of(*item), item.key());
  return names;
}

inline void clear_gradients(const Tensors& parameters) {
  for (const at::Tensor& parameter : parameters) parameter.mutable_grad().reset();
}

}  // namespace ampguard::internal
