#include "simulator/torch/arithmetic.h"

#include <ATen/ATen.h>

#include <cmath>
#include <limits>
#include <span>

#include "simulator/core/machine.h"
#include "simulator/torch/operators.h"

namespace ampguard::simulator {
namespace {

using c10::DispatchKey;

// For a bad label the CPU's kernel throws at once. CUDA's asserts on the device, and the host goes on until it waits.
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

// Some operators sum over the rows in fp32 on CUDA, where the CPU's kernels sum in the arguments' type.
bool compute_in_fp32(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const std::string& name = op.schema().name();
  if (name != "aten::native_layer_norm_backward" && name != "aten::convolution_backward") return false;
  const at::Tensor weight = argument(op, stack, "weight").toOptional<at::Tensor>().value_or(at::Tensor());
  const at::ScalarType type = argument(op, stack, "input").toTensor().scalar_type();
  if (!c10::isReducedFloatingType(type) || !weight.defined() || weight.scalar_type() != type) return false;
  const auto cast_last = [&](size_t count, at::ScalarType to) {
    for (c10::IValue& value : std::span(stack).last(count)) {
      if (value.isTensor() && value.toTensor().defined()) value = value.toTensor().to(to);
    }
  };
  cast_last(op.schema().arguments().size(), at::kFloat);
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack);
  cast_last(op.schema().returns().size(), type);
  return true;
}

}  // namespace

void compute(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  if (name.starts_with("aten::nll_loss")) assert_on_bad_labels(op, *stack);
  if (compute_in_fp32(op, *stack)) return;
  const bool takes_statistics = name == "aten::native_batch_norm" && argument(op, *stack, "training").toBool();
  const auto running_variance =
      takes_statistics ? argument(op, *stack, "running_var").toOptional<at::Tensor>() : std::nullopt;
  op.redispatchBoxed(c10::DispatchKeySet(keys.has(DispatchKey::Sparse) ? DispatchKey::SparseCPU : DispatchKey::CPU),
                     stack);
  if (takes_statistics) spoil_overflowed_channels(*stack, running_variance);
}

}  // namespace ampguard::simulator
