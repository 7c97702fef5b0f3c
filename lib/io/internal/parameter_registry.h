// Some calls get a model but no optimizer. This registry tells them who keeps an fp32 master of a parameter, and
// whether a SwappedWeights has put other values into it.
#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <memory>

#include "ampguard/core/types.h"

namespace ampguard::internal {

struct MasterHooks {
  // `set` receives the values that are loaded into the parameter, before any rounding.
  std::function<void(const at::Tensor&)> set;
  // `before_a_cast` returns the values in the master's precision, or an undefined tensor. It may throw to refuse.
  std::function<at::Tensor()> before_a_cast;
};
// The hooks stay registered for as long as the result lives. They do not keep the parameter alive.
std::shared_ptr<void> register_master_hooks(const at::Tensor& parameter, MasterHooks hooks);
// Returns the parameter's values, in its master's precision if it has one.
at::Tensor values_for_a_cast(const at::Tensor& parameter);
// Passes `values` to each master of `parameter`. Call this after the parameter itself has been written.
void refresh_masters(const at::Tensor& parameter, const at::Tensor& values);

// The mark stays for as long as the result lives.
std::shared_ptr<void> mark_as_swapped(const at::Tensor& parameter);
// Throws if a SwappedWeights holds one of the model's parameters.
void check_not_swapped(const torch::nn::Module& model, const char* call);
// Throws if a SwappedWeights holds one of `parameters`, and names it from `names`.
void check_not_swapped(const Tensors& parameters, const std::vector<std::string>& names, const char* call);

}  // namespace ampguard::internal
