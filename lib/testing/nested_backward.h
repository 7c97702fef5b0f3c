// This is a reentrant checkpoint of `input * weight`. The weight is in no graph but the one that backward() builds.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "ampguard/core/types.h"

namespace ampguard::testing {

struct Reentrant : torch::autograd::Function<Reentrant> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input, const Tensors* weight) {
    context->saved_data["input"] = input;
    context->saved_data["weight"] = weight->front();
    return input * weight->front();
  }
  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    const at::AutoGradMode with_grad(true);
    const at::Tensor input = context->saved_data["input"].toTensor().detach().requires_grad_();
    (input * context->saved_data["weight"].toTensor()).backward(gradients[0]);
    return {input.grad(), at::Tensor()};
  }
};

}  // namespace ampguard::testing
