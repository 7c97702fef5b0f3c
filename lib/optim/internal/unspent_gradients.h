// An optimizer's gradients as a step outside a Trainer finds them: in true units, and absent if that optimizer has
// spent them. The program has them back as they were when this ends, but for a division by a count.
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
  // Throws, with nothing changed, if a step on them could not be right.
  UnspentGradients(torch::optim::Optimizer& optimizer, bool allows_unscaled_fp16);

  bool are_all_absent() const { return std::ranges::count(due_, nullptr) == std::ssize(due_); }
  // That of the scaler whose backward pass made them, if any.
  std::shared_ptr<LossScale> scale() const;
  // Each is divided once, whichever optimizers share it.
  void divide_by(double count, const LossScale& scale);
  SharedDecision judge(Transaction& transaction, const ScaleInputs& scaling) const;
  SharedDecision step(const ScaleInputs& scaling);

 private:
  ScaleInputs in_true_units(ScaleInputs scaling) const;

  std::shared_ptr<OptimizerAdapter> adapter_;
  Tensors& parameters_;
  std::vector<GradientState*>& due_;  // null for a parameter whose gradient is absent
  std::vector<std::pair<size_t, at::Tensor>> spent_;
  ScopeGuard put_back_;
};

// By the factor of `bulk`, once that is launched. A narrow gradient is replaced by an fp32 one.
void multiply_gradient(at::Tensor& gradient, MultiTensorApply& multi_apply);

}  // namespace ampguard::internal
