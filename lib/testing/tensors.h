// This header copies a model's state, and compares tensors in a way that says where two tensors differ.
#pragma once

#include <torch/nn/module.h>

#include <string>

#include "ampguard/core/types.h"

namespace ampguard::testing {

NamedTensors copies_of(const NamedTensors& tensors);
// The state is a copy of the parameters, followed by the buffers.
NamedTensors state_of(const torch::nn::Module& model);
// A parameter with no gradient has zeros.
NamedTensors gradients_of(const torch::nn::Module& model);
// The values are copied into the parameters and buffers of the same names.
void load_into(torch::nn::Module& model, const NamedTensors& values);

// A Tolerance says how far a tensor may be from the expected one. With every field at 0, the two have to be equal.
// Infinities and NaNs match only their like.
struct Tolerance {
  // These two fields are torch.allclose's atol and rtol: each element may be off by absolute + relative * |expected|.
  double absolute = 0;
  double relative = 0;
  // A tensor with elements outside that bound still passes if ||actual - expected|| / ||expected|| is at most this.
  double relative_l2_error = 0;
};

// The result is empty if the two agree. Otherwise it reads "expected ..., actual ...", and gives the bound.
std::string difference(const at::Tensor& actual, const at::Tensor& expected, const Tolerance& tolerance = {});
std::string difference(const NamedTensors& actual, const NamedTensors& expected, const Tolerance& tolerance = {});

// The preview shows the tensor's first few values.
std::string preview(const at::Tensor& tensor);

}  // namespace ampguard::testing
