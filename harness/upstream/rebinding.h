// Python's DataParallel makes a replica by copying the model, and then rebinding the copy's parameters to
// differentiable copies of the model's. Whatever else a layer has cached is left pointing at the old tensors.
#pragma once

#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>

#include <tuple>

#include "ampguard/core/types.h"

namespace ampguard::upstream {

// A module's table of parameters is protected, and this subclass opens it.
struct ParameterTable : torch::nn::Module {
  static NamedTensors& of(torch::nn::Module& module) { return module.*&ParameterTable::parameters_; }
};

// `replica` has to be a copy of `model` on `device`, and both have to consist of layers with no children.
inline void rebind_parameters(torch::nn::Module& replica, const torch::nn::Module& model, at::Device device) {
  for (const auto& child : model.named_children()) {
    torch::nn::Module& copy = *replica.named_children()[child.key()];
    NamedTensors& registered = ParameterTable::of(copy);
    for (const auto& item : child.value()->named_parameters()) registered[item.key()] = item->to(device).clone();
    const auto rebind_members = [&](auto* layer) {
      if (layer != nullptr) std::tie(layer->weight, layer->bias) = std::tie(registered["weight"], registered["bias"]);
    };
    rebind_members(copy.as<torch::nn::Conv2d>());
    rebind_members(copy.as<torch::nn::Linear>());
  }
}

}  // namespace ampguard::upstream
