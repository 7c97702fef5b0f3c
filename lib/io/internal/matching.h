// Matches named tensors to a model's, and writes them.
#pragma once

#include "ampguard/io/weights.h"

namespace ampguard::internal {

struct Match {
  std::string name;
  at::Tensor target;
  at::Tensor values;
};

struct Matching {
  // Throws if values do not fit the tensor of their name. A tied tensor is matched once, under any of its names.
  Matching(const torch::nn::Module& model, const NamedTensors& given, const LoadWeightsOptions& options);
  // Throws if a given name is not the model's.
  static std::vector<Match> of_some(const torch::nn::Module& model, const NamedTensors& given);

  std::vector<Match> matches;
  LoadedWeights left;
};

// Whether one of `prefixes` is `name`, or names a module that it is in.
bool is_under(const std::string& name, const std::vector<std::string>& prefixes);

// Throws unless `values` survive as `type`, apart from rounding.
void check_fits(const std::string& name, const at::Tensor& values, at::ScalarType type);

// Calls `visit` with each of the model's parameters and buffers, once, while it is whole. That is
// collective if modules are wrapped.
void for_each_whole(torch::nn::Module& model, const std::function<void(const at::Tensor&)>& visit);

}  // namespace ampguard::internal
