// The containers of tensors that the whole library uses.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/ordered_dict.h>

#include <string>
#include <vector>

namespace ampguard {

using Tensors = std::vector<at::Tensor>;

// Module::named_parameters() returns this type.
using NamedTensors = torch::OrderedDict<std::string, at::Tensor>;

}  // namespace ampguard
