// load_weights(), export_weights() and SwappedWeights match named tensors to a model's with these functions.
#pragma once

#include <unordered_map>

#include "ampguard/io/weights.h"

namespace ampguard::internal {

struct WeightMatch {
  std::string name;
  at::Tensor target;
  at::Tensor values;
};
// The key is the target's identity_of(), so a tied tensor is matched once, under any of its names.
using WeightMatches = std::unordered_map<const void*, WeightMatch>;

// Lists in `unmatched` the names that only one side has. Throws if values do not fit the tensor of their name.
WeightMatches match_weights(const torch::nn::Module& model, const NamedTensors& given,
                            const LoadWeightsOptions& options, LoadedWeights& unmatched);
// Matches some of the model's tensors. Throws if a given name is not the model's.
WeightMatches match_subset(const torch::nn::Module& model, const NamedTensors& given);

// Returns whether one of `prefixes` is `name`, or names a module that contains it.
bool is_under(const std::string& name, const std::vector<std::string>& prefixes);

// Throws unless `values` survive as `type`, apart from rounding.
void check_fits(const std::string& name, const at::Tensor& values, at::ScalarType type);

// Calls `visit` once with each of the model's parameters and buffers, while that tensor is unsharded. If modules are
// wrapped, every rank has to make this call.
void for_each_whole(torch::nn::Module& model, const std::function<void(const at::Tensor&)>& visit);

}  // namespace ampguard::internal
