// What a scaler can see of a loop that is not the Trainer's, and the mistakes that it warns of there.
#pragma once

#include "ampguard/amp/internal/advisor.h"
#include "ampguard/amp/internal/gradient_ledger.h"

namespace ampguard::internal {

class LoopWatch {
 public:
  // These two run on autograd's threads. `graph` is the one behind `loss`.
  void before_backward(const at::Tensor& loss, const std::vector<GraphNode>& graph);
  void after_backward(const Tensors& leaves);

  // Before the scaler changes any gradient. It `scales` unless the scale is always 1.
  void before_unscaling(const GradientLedger::Survey& gradients, bool scales);
  void after_update(const Scaling& scaling);

 private:
  // Clipping does not count as a write in autograd, so it is told by what it does to one gradient.
  struct Sample {
    WeakTensor parameter;
    at::Tensor largest;
  };

  Advisor advisor_;
  std::mutex autograd_threads_;
  std::optional<Sample> sample_;
  int64_t updates_ = 0;
};

}  // namespace ampguard::internal
