// UnspentGradients prepares an optimizer's gradients for a step outside a Trainer. While it lives, the gradients that
// this optimizer has already spent are hidden. Afterwards the program has all of them back as they were, except for a
// division by a count.
//
//   UnspentGradients gradients(optimizer, /*allows_unscaled_fp16=*/false);
//   scale.record(gradients.step(scale.step_inputs()));
#pragma once

#include <algorithm>

#include "ampguard/core/internal/multi_tensor.h"
#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/optim/internal/optimizer_adapter.h"

namespace ampguard::internal {

class UnspentGradients {
 public:
  // The constructor throws, with nothing changed, if a step on these gradients could not be right.
  UnspentGradients(torch::optim::Optimizer& optimizer, bool allows_unscaled_fp16);

  bool are_all_absent() const { return std::ranges::count(states_, nullptr) == std::ssize(states_); }
  // Returns the loss scale of the backward pass that made the gradients, or null if it had none.
  std::shared_ptr<LossScale> scale() const;
  // Each gradient is divided only once, however many optimizers share it.
  void divide_by(double count, const LossScale& scale);
  SharedDecision check(Transaction& transaction, const ScaleInputs& inputs) const;
  SharedDecision step(const ScaleInputs& inputs);

 private:
  ScaleInputs in_true_units(ScaleInputs inputs) const;

  std::shared_ptr<OptimizerAdapter> adapter_;
  Tensors& parameters_;
  std::vector<GradientState*>& states_;  // An entry is null if its parameter's gradient is absent or spent.
  std::vector<std::pair<size_t, at::Tensor>> spent_;
  ScopeGuard put_back_;
};

// Multiplies `gradient` by the factor of `multi_apply`, once that is launched. An fp32 gradient replaces a narrow one.
void multiply_gradient(at::Tensor& gradient, MultiTensorApply& multi_apply);

}  // namespace ampguard::internal
