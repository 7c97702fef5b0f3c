// The parameters of any optimizer.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <unordered_map>
#include <unordered_set>

#include "ampguard/core/internal/libtorch_private.h"

namespace ampguard::internal {

// `tensors`, each once, without those that are among `others`.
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

// Each parameter's first name, by its identity_of().
inline std::unordered_map<const void*, std::string> names_in(const torch::nn::Module& model) {
  std::unordered_map<const void*, std::string> names;
  for (const auto& item : model.named_parameters()) names.emplace(identity_of(*item), item.key());
  return names;
}

inline void clear_gradients(const Tensors& parameters) {
  for (const at::Tensor& parameter : parameters) parameter.mutable_grad().reset();
}

}  // namespace ampguard::internal
