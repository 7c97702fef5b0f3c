#include "simulator/torch/arithmetic.h"

#include <ATen/ATen.h>

#include <cmath>
#include <limits>

#include "simulator/core/machine.h"
#include "simulator/torch/operators.h"

namespace ampguard::simulator {
namespace {

using c10::DispatchKey;

// The CPU's kernel throws at once. CUDA's asserts on the device, and the host goes on until it next waits.
void assert_on_bad_labels(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const at::Tensor scores = argument(op, stack, "self").toTensor();
  const at::Tensor labels = argument(op, stack, "target").toTensor();
  const int64_t classes = scores.size(scores.dim() > 1 ? 1 : 0);
  const at::Tensor is_bad =
      (labels.lt(0) | labels.ge(classes)) & labels.ne(argument(op, stack, "ignore_index").toInt());
  if (!is_bad.any().item<bool>()) return;
  fail_on_device("device-side assert triggered");
  argument(op, stack, "target") = labels.masked_fill(is_bad, 0);
}

// CUDA merges partial variances in fp32, and multiplies an overflowed term by the count of an empty part. So a channel
// that the CPU normalises to zeros comes out as NaN. For rows of channels there are four parts, so four rows fill them.
void spoil_overflowed_channels(const torch::jit::Stack& stack, const std::optional<at::Tensor>& running_variance) {
  const at::Tensor& output = torch::jit::peek(stack, 0, 3).toTensor();
  const at::Tensor& inverse_deviation = torch::jit::peek(stack, 2, 3).toTensor();
  if (output.scalar_type() == at::kDouble || (output.dim() == 2 && output.size(0) >= 4)) return;
  const at::Tensor has_overflowed =
      inverse_deviation.to(at::kFloat).lt(1 / std::sqrt(std::numeric_limits<float>::max()));
  output.movedim(1, -1).masked_fill_(has_overflowed, NAN);
  inverse_deviation.masked_fill_(has_overflowed, NAN);
  if (running_variance && running_variance->defined()) running_variance->masked_fill_(has_overflowed, NAN);
}

}  // namespace

void compute(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  if (name.starts_with("aten::nll_loss")) assert_on_bad_labels(op, *stack);
  const bool takes_statistics = name == "aten::native_batch_norm" && argument(op, *stack, "training").toBool();
  const auto running_variance =
      takes_statistics ? argument(op, *stack, "running_var").toOptional<at::Tensor>() : std::nullopt;
  op.redispatchBoxed(c10::DispatchKeySet(keys.has(DispatchKey::Sparse) ? DispatchKey::SparseCPU : DispatchKey::CPU),
                     stack);
  if (takes_statistics) spoil_overflowed_channels(*stack, running_variance);
}

}  // namespace ampguard::simulator
