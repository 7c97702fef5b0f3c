// Puts the buffers and the random numbers back when it ends, for passes over batches that must not change a run.
//
//   NoTraces no_traces(model, device);
//   batches.for_each([&](const Batch& batch) {
//     no_traces.follow(batch);
//     model.forward(batch[0]);
//   });
//
// A buffer may grow meanwhile. One that is computed from a batch is a bank of rows, and is shrunk again. Any other is a
// cache such as a table of positions, and stays, because the model may keep its length in a plain variable.
#pragma once

#include <unordered_set>

#include "ampguard/base/internal/random_scope.h"

namespace ampguard::internal {

class NoTraces {
 public:
  NoTraces(torch::nn::Module& model, at::Device device);
  NoTraces(const NoTraces&) = delete;
  NoTraces& operator=(const NoTraces&) = delete;
  ~NoTraces() = default;

  void follow(const Tensors& batch);

 private:
  BufferSnapshot buffers_;
  RandomScope random_;
  std::unordered_set<const void*> from_batches_;  // the memory that holds what was computed from them
  OnExit put_back_;
  std::optional<OnExit> stop_following_;
};

}  // namespace ampguard::internal
