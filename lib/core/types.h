#pragma once

#include <ATen/core/Tensor.h>
#include <torch/ordered_dict.h>

#include <string>
#include <vector>

namespace ampguard {

using Tensors = std::vector<at::Tensor>;

// What Module::named_parameters() returns.
using NamedTensors = torch::OrderedDict<std::string, at::Tensor>;

}  // namespace ampguard
