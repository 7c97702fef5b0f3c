// What the library knows about a parameter that it is given with no optimizer: who keeps a master of it, and whether
// other values are standing in for its own.
#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <memory>

#include "ampguard/base/types.h"

namespace ampguard::internal {

// For as long as the result lives, `set_master` is given what is loaded into `parameter`, before any rounding.
std::shared_ptr<void> keep_master_of(const at::Tensor& parameter, std::function<void(const at::Tensor&)> set_master);
// Call it after `parameter` itself has been written.
void refresh_masters(const at::Tensor& parameter, const at::Tensor& values);

std::shared_ptr<void> mark_as_swapped(const at::Tensor& parameter);
// Throws if a SwappedWeights holds one of the model's parameters.
void check_not_swapped(const torch::nn::Module& model, const char* call);

}  // namespace ampguard::internal
