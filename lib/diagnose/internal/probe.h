// Runs a loss function on a model as often as needed, from the same state each time, and leaves no trace.
#pragma once

#include <functional>

#include "ampguard/core/internal/random_state.h"
#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/core/internal/snapshots.h"
#include "ampguard/core/loss.h"

namespace ampguard::internal {

class Probe {
 public:
  Probe(torch::nn::Module& model, const LossFunction& loss);

  // In fp32 or wider. Undefined if there is no loss.
  at::Tensor loss(const Batch& batch, at::ScalarType precision) const;

  // Calls `use` with the loss as it is with no autocast, and with narrow weights and inputs widened.
  void with_fp32_loss(const Batch& batch, const std::function<void(const at::Tensor&)>& use) const;

  // Scaled, one for each of trainable(), and undefined where there is none. Keeps the graph.
  Tensors gradients(const at::Tensor& loss, double scale) const;

  // A tied one stands once.
  const NamedTensors& trainable() const { return trainable_; }

 private:
  void go_back() const {
    buffers_.restore();
    random_.rewind();
  }

  torch::nn::Module& model_;
  const LossFunction& loss_;
  NamedTensors trainable_;
  at::Device device_;
  BufferSnapshot buffers_{model_};
  mutable RandomScope random_{device_, RnnMasks::kAlways};
  ScopeGuard at_the_end_{[this] { go_back(); }};
};

}  // namespace ampguard::internal
