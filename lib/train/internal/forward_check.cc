#include "ampguard/train/internal/forward_check.h"

#include <ATen/ops/stack.h>

#include <cmath>

#include "ampguard/base/internal/modules.h"
#include "ampguard/base/internal/survey.h"
#include "kernels/ieee.h"

namespace ampguard::internal {
namespace {

at::Tensor witness_of(const at::Tensor& loss, const Tensors& variances, const BufferSnapshot& before) {
  // A finite fp64 loss need not fit fp32.
  at::Tensor witness = (loss.scalar_type() == at::kDouble ? loss.mul(0) : loss).to(at::kFloat);
  if (variances.empty()) return witness;
  // An infinite variance can normalise to zeros, so the loss need not show it, and no later batch would undo it.
  Survey survey(loss.device());
  for (const at::Tensor& variance : variances) survey.non_finite(variance);
  const at::Tensor has_overflowed = survey.launch().any();
  if (loss.is_cpu() && !has_overflowed.item<bool>()) return witness;
  return witness.masked_fill(has_overflowed.logical_and(before.is_spoiled(loss.device())), NAN);
}

}  // namespace

ForwardCheck::ForwardCheck(const at::Tensor& loss, torch::nn::Module& model, const BufferSnapshot& before)
    : witness_(witness_of(loss.detach().reshape({}), running_variances(model), before)),
      on_host_(witness_.is_alias_of(loss) ? witness_.view({1}) : at::stack({loss.detach().reshape({}), witness_})) {}

bool ForwardCheck::passes() const { return is_finite(on_host_.wait()[-1].item<double>()); }

}  // namespace ampguard::internal
