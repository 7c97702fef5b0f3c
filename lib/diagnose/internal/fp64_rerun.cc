#include "ampguard/diagnose/internal/fp64_rerun.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/empty.h>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/diagnose/internal/fused_formulas.h"

namespace ampguard::internal {
namespace {

constexpr double kFp16Epsilon = 0x1p-10;
constexpr double kBf16Epsilon = 0x1p-7;
// A narrow kernel adds up in fp32 and rounds once, but an fp32 kernel rounds at every addition.
constexpr double kFp32Rounding = 256 * FLT_EPSILON;

// CTC's table for backward is only partly written, and the total weight of an unreduced loss not at all on a GPU.
bool has_only_one_true_result(const KernelCall& call) {
  const bool is_unreduced = call.argument({"reduction"}).toOptional<int64_t>() == at::Reduction::None;
  return call.name().ends_with("ctc_loss") || (call.has_in_its_name({"nll_loss"}) && is_unreduced);
}

OperatorCall::Values run_in_fp64(const KernelCall& call, const KernelCall::Change& change, at::ScalarType inner_type) {
  if (is_fused_attention(call)) return attention_formula(call.in_fp64(std::nullopt, change), inner_type);
  if (is_fused_rnn(call)) return rnn_formula(call.in_fp64(at::kCPU, change));
  // A GPU would leave a convolution to the same cuDNN that is in question. It would also answer a probability that
  // has been moved above 1 with a device-side assert, which ends the run.
  const bool needs_the_cpu = call.has_in_its_name({"convolution", "binary_cross_entropy"});
  const KernelCall wide = call.in_fp64(needs_the_cpu ? std::optional<at::Device>(at::kCPU) : std::nullopt, change);
  OperatorCall::Values stack = wide.arguments();
  call.op().callBoxed(stack);
  if (has_only_one_true_result(call)) stack.resize(1);
  for (const size_t index : call.hidden_results()) stack.push_back(wide.arguments()[index]);
  return stack;
}

KernelCall::Change rounding_once_more(const Rounding& rounding, double direction) {
  return [=, signs = at::make_generator<at::CPUGeneratorImpl>(/*seed=*/1)](const std::string& argument,
                                                                           const at::Tensor& tensor) {
    if (tensor.layout() != at::kStrided && !tensor.is_sparse()) return;
    // A kernel adds a mask in fp32, and a narrow rounding of its huge values would excuse any result.
    const bool is_a_mask = argument == "attn_mask" || argument == "attn_bias";
    const double step = direction * (is_a_mask ? FLT_EPSILON : rounding.relative) / 2;
    const at::Tensor values = tensor.is_sparse() ? unmerged_values(tensor) : tensor;
    const at::Tensor coins = at::empty(values.sizes(), at::kByte).bernoulli_(0.5, signs);
    values.mul_(coins.to(values.device(), at::kDouble) * (2 * step) + (1 - step));
  };
}

}  // namespace

Rounding rounding_in(const KernelCall& call, const Tensors& results) {
  Tensors tensors = call.tensors_read();
  tensors.insert(tensors.end(), results.begin(), results.end());
  // On a GPU these may use TF32, which cuDNN does by default and which has as many digits as fp16.
  const bool may_use_tf32 = results[0].is_cuda() && call.has_in_its_name({"mm", "convolution", "rnn", "attention"});
  Rounding rounding;
  for (const at::Tensor& tensor : tensors) {
    const at::ScalarType type = c10::toRealValueType(tensor.scalar_type());
    if (!has_kernel(type)) continue;
    const bool has_ten_bits = type == at::kHalf || may_use_tf32;
    const double relative = type == at::kBFloat16 ? kBf16Epsilon : (has_ten_bits ? kFp16Epsilon : kFp32Rounding);
    if (type == at::kHalf) rounding.smallest_normal = 0x1p-14;
    if (relative < rounding.relative || (relative == rounding.relative && type == at::kFloat)) continue;
    rounding.type = type;
    rounding.relative = relative;
  }
  return rounding;
}

OperatorCall::Values exact_results(const KernelCall& call) { return run_in_fp64(call, nullptr, at::kDouble); }

OperatorCall::Values results_after_rounding(const KernelCall& call, const Rounding& rounding, double direction) {
  return run_in_fp64(call, rounding_once_more(rounding, direction), rounding.type);
}

}  // namespace ampguard::internal
