// What the library knows about a parameter that it is given with no optimizer: who keeps a master of it, and whether
// other values are standing in for its own.
#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <memory>

#include "ampguard/core/types.h"

namespace ampguard::internal {

struct MasterHooks {
  // It is given what is loaded into the parameter, before any rounding.
  std::function<void(const at::Tensor&)> set;
  // The parameter is about to be cast. It gives the values with the master's bits, or nothing, and may refuse.
  std::function<at::Tensor()> before_a_cast;
};
// For as long as the result lives, which does not keep the parameter alive.
std::shared_ptr<void> register_master_hooks(const at::Tensor& parameter, MasterHooks keeper);
// With a master's bits, if there is one.
at::Tensor values_for_a_cast(const at::Tensor& parameter);
// Call it after `parameter` itself has been written.
void refresh_masters(const at::Tensor& parameter, const at::Tensor& values);

std::shared_ptr<void> mark_as_swapped(const at::Tensor& parameter);
// Throws if a SwappedWeights holds one of the model's parameters.
void check_not_swapped(const torch::nn::Module& model, const char* call);
// Likewise for these, which have these names.
void check_not_swapped(const Tensors& parameters, const std::vector<std::string>& names, const char* call);

}  // namespace ampguard::internal
