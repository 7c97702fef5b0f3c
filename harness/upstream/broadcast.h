// This header makes two replicas as Python's DataParallel does. The first replica is not the model itself: it has the
// model's memory, but in tensors of its own.
#pragma once

#include <ATen/ops/cat.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/modules/embedding.h>

#include "harness/loops.h"

namespace ampguard::upstream {

// One node of the graph gives each replica its weight. Backward adds their gradients in flat form, as the first
// releases did whatever their layout.
struct Broadcast : torch::autograd::Function<Broadcast> {
  static Tensors forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& weight) {
    return {weight, weight.clone()};
  }
  static Tensors backward(torch::autograd::AutogradContext* /*context*/, const Tensors& gradients) {
    return {(gradients[0].reshape(-1) + gradients[1].reshape(-1)).view_as(gradients[0])};
  }
};

inline at::Tensor embed_on_replicas(const torch::nn::Embedding& model, const at::Tensor& indices) {
  Tensors outputs;
  for (const at::Tensor& weight : Broadcast::apply(model->weight)) {
    torch::nn::Embedding replica(model->options);
    replica->weight = weight;
    outputs.push_back(replica(indices.chunk(2).at(outputs.size())));
  }
  return at::cat(outputs);
}

// What the first replica writes into a buffer reaches the model. What it assigns to one does not.
inline void pass_on_replicas(torch::nn::Module& model, const harness::ReplicaForward& forward, const at::Tensor& rows) {
  const std::shared_ptr<torch::nn::Module> first = model.clone();
  const std::shared_ptr<torch::nn::Module> second = model.clone();
  for (const auto& buffer : model.named_buffers()) first->named_buffers()[buffer.key()].set_data(*buffer);
  forward(*first, {rows.chunk(2).at(0)});
  forward(*second, {rows.chunk(2).at(1)});
}

}  // namespace ampguard::upstream
