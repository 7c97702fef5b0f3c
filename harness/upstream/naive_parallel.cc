#include "harness/upstream/naive_parallel.h"

#include <ATen/ops/cat.h>

namespace ampguard::upstream {

Tensors naive_parallel(torch::nn::Module& model, int64_t count, const harness::ReplicaForward& forward,
                       const Tensors& inputs) {
  std::vector<std::shared_ptr<torch::nn::Module>> others;
  for (int64_t replica = 1; replica < count; ++replica) {
    const Tensors copies = others.emplace_back(model.clone())->parameters();
    for (size_t index = 0; index < copies.size(); ++index) copies[index].detach_().copy_(model.parameters()[index]);
  }
  Tensors joined;
  for (int64_t replica = 0; replica < count; ++replica) {
    Tensors chunk;
    for (const at::Tensor& input : inputs) chunk.push_back(input.chunk(count).at(replica));
    const Tensors outputs = forward(replica == 0 ? model : *others[replica - 1], chunk);
    joined.resize(outputs.size());
    for (size_t index = 0; index < outputs.size(); ++index) {
      const at::Tensor part = outputs[index].dim() == 0 ? outputs[index].unsqueeze(0) : outputs[index];
      joined[index] = replica == 0 ? part : at::cat({joined[index], part});
    }
  }
  return joined;
}

}  // namespace ampguard::upstream
