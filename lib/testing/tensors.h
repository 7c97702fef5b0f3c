// Copies of a model's state, and comparisons that say where two tensors differ.
#pragma once

#include <torch/nn/module.h>

#include <string>

#include "ampguard/core/types.h"

namespace ampguard::testing {

NamedTensors copies_of(const NamedTensors& tensors);
// Parameters, then buffers.
NamedTensors state_of(const torch::nn::Module& model);
// A parameter with no gradient has zeros.
NamedTensors gradients_of(const torch::nn::Module& model);
// Into the parameters and buffers of those names.
void load_into(torch::nn::Module& model, const NamedTensors& values);

// Each element within absolute + relative * |expected|, or else the whole within `norm` * its 2-norm.
// With all three 0, exact. Infinities and NaNs match only their like.
struct Tolerance {
  double absolute = 0;
  double relative = 0;
  double norm = 0;
};

// Empty if they agree, and otherwise "expected ..., actual ...".
std::string difference(const at::Tensor& actual, const at::Tensor& expected, const Tolerance& tolerance = {});
std::string difference(const NamedTensors& actual, const NamedTensors& expected, const Tolerance& tolerance = {});

// Its first few values.
std::string preview(const at::Tensor& tensor);

}  // namespace ampguard::testing
