// Puts the buffers and the random numbers back when it ends, for passes over batches that must not change a run.
//
//   SideEffectGuard side_effects(model, device);
//   batches.for_each([&](const Batch& batch) {
//     side_effects.follow(batch);
//     model.forward(batch[0]);
//   });
#pragma once

#include "ampguard/core/internal/batch_flow.h"
#include "ampguard/core/internal/random_scope.h"

namespace ampguard::internal {

class SideEffectGuard {
 public:
  SideEffectGuard(torch::nn::Module& model, at::Device device) : buffers_(model), random_(device), flow_(model) {}

  void follow(const Tensors& batch) { flow_.follow(batch); }

 private:
  BufferSnapshot buffers_;
  RandomScope random_;
  BatchFlow flow_;
  ScopeGuard put_back_{[this] {
    buffers_.restore([&](const at::Tensor& buffer) { return flow_.has_reached(buffer); });
    random_.rewind();
  }};
};

}  // namespace ampguard::internal
