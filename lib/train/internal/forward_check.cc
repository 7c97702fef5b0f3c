#include "ampguard/train/internal/forward_check.h"

#include <ATen/ops/stack.h>

#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/multi_tensor.h"

namespace ampguard::internal {

ForwardCheck check_forward(const at::Tensor& loss, torch::nn::Module& model, const BufferSnapshot& before) {
  const Tensors variances = running_variances(model);
  if (variances.empty()) return {.loss = loss.item<double>()};
  // An infinite variance can normalise to zeros, so the loss need not show it, and no later batch would undo it.
  MultiTensorReduce multi_reduce(loss.device());
  for (const at::Tensor& variance : variances) multi_reduce.non_finite(variance);
  const at::Tensor has_overflowed = multi_reduce.launch().any();
  if (loss.is_cpu() && !has_overflowed.item<bool>()) return {.loss = loss.item<double>()};
  const at::Tensor both =
      at::stack({loss.detach().reshape({}), has_overflowed.logical_and(before.is_spoiled(loss.device()))}).cpu();
  return {.loss = both[0].item<double>(), .has_spoiled_statistics = both[1].item<double>() != 0};
}

}  // namespace ampguard::internal
