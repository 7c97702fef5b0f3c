// Python's reentrant activation checkpoint is a custom function of the block's inputs, whose backward runs the block
// again and then a backward pass of its own. It keeps neither autocast nor random numbers.
#pragma once

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/module.h>

#include <functional>

#include "ampguard/core/types.h"

namespace ampguard::upstream {

using Block = std::function<Tensors(const Tensors&)>;
// Both reentrant_checkpoint() and ampguard's recompute() have this type.
using Checkpointer = std::function<Tensors(torch::nn::Module&, const Block&, const Tensors&)>;

struct Reentrant : torch::autograd::Function<Reentrant> {
  struct Call : torch::CustomClassHolder {
    Block block;
    Tensors arguments;
    bool by_inputs_only = false;  // With this flag, the replay leaves no gradient on the weights.
  };

  static Tensors run(const Block& block, const Tensors& arguments, bool by_inputs_only) {
    const auto call = c10::make_intrusive<Call>();
    call->block = block;
    call->arguments = arguments;
    call->by_inputs_only = by_inputs_only;
    Tensors inputs = arguments;
    std::erase_if(inputs, std::not_fn(&at::Tensor::defined));
    return apply(at::TensorList(inputs), call);
  }

  static Tensors forward(torch::autograd::AutogradContext* context, at::TensorList /*inputs*/,
                         const c10::intrusive_ptr<Call>& call) {
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    return call->block(call->arguments);
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& output_gradients) {
    const auto& call = dynamic_cast<const Call&>(*context->saved_data["call"].toCapsule());
    const at::AutoGradMode with_graph(true);
    Tensors leaves;
    // PyTorch before 1.1 did not ask whether the argument is a tensor at all.
    for (const at::Tensor& argument : call.arguments) {
      leaves.push_back(argument.detach().requires_grad_(argument.requires_grad()));
    }
    torch::autograd::backward(call.block(leaves), output_gradients, std::nullopt, /*create_graph=*/false,
                              call.by_inputs_only ? leaves : Tensors());
    Tensors gradients;
    for (const at::Tensor& leaf : leaves) gradients.push_back(leaf.grad());
    gradients.emplace_back();  // The argument `call` gets no gradient.
    return gradients;
  }
};

inline Tensors reentrant_checkpoint(torch::nn::Module& /*owner*/, const Block& block, const Tensors& arguments) {
  return Reentrant::run(block, arguments, /*by_inputs_only=*/false);
}

}  // namespace ampguard::upstream
