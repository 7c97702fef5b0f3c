// These rules hold in an Autocast of any type, fp32 included: sums over rows are taken in fp32, in results and in
// gradients, some operators with no narrow kernel run in fp32, attention has true gradients under any mask, a clamp
// keeps its epsilon, and BatchNorm keeps no statistics that are not finite. The rules see an operator's arguments after
// autocast has cast them.
#include <ATen/autocast_mode.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/stack.h>

#include "ampguard/amp/internal/operator_rules.h"
#include "ampguard/core/internal/libtorch_private_dispatch.h"
#include "ampguard/core/internal/snapshots.h"

namespace ampguard::internal {
namespace {

// The backward of each of these operators takes nothing but the gradient, and sums in that gradient's type.
constexpr std::array kLookups = {"embedding", "index_select", "gather", "unfold", "im2col"};
// The operators below run in fp32 as a whole if they take part in a gradient, which their kernels would sum narrow.
constexpr std::array kGradientsOnAnyDevice = {"take", "_adaptive_avg_pool2d", "adaptive_max_pool2d",
                                              "adaptive_max_pool3d"};
constexpr std::array kGradientsOnTheCpu = {"native_layer_norm", "_trilinear", "replication_pad1d", "replication_pad2d",
                                           "replication_pad3d"};
// These operators keep a sum, a count or a coordinate in the narrow type, which spoils the result itself.
constexpr std::array kResultsOnAnyDevice = {
    "index_add",      "index_add_",           "index_reduce",       "index_reduce_",
    "scatter_add",    "scatter_add_",         "scatter_reduce.two", "scatter_reduce_.two",
    "segment_reduce", "_adaptive_avg_pool3d", "grid_sampler_2d",    "grid_sampler_3d",
    "logsumexp"};
constexpr std::array kPuts = {"index_put", "index_put_", "put", "put_"};
// On the CPU, col2im sums narrow and the others have no narrow kernel.
constexpr std::array kResultsOnTheCpu = {"col2im", "avg_pool3d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"};
constexpr std::array kFourierTransforms = {"fft_fft",    "fft_fft2",   "fft_fftn",  "fft_ifft",  "fft_ifft2",
                                           "fft_ifftn",  "fft_rfft",   "fft_rfft2", "fft_rfftn", "fft_irfft",
                                           "fft_irfft2", "fft_irfftn", "fft_hfft",  "fft_hfft2", "fft_hfftn",
                                           "fft_ihfft",  "fft_ihfft2", "fft_ihfftn"};

bool always(Arguments /*arguments*/) { return true; }
bool on_the_cpu(Arguments arguments) { return arguments[0].toTensor().is_cpu(); }
bool accumulates(Arguments arguments) { return arguments[3].toBool(); }
// Operands of two types already meet in fp32, and so does their result.
bool are_of_one_type(Arguments arguments) {
  return arguments[0].toTensor().scalar_type() == arguments[1].toTensor().scalar_type();
}
// A transform of fp16 on CUDA is left alone, because the code after it expects its narrow complex result.
bool on_the_cpu_or_in_bf16(Arguments arguments) {
  return on_the_cpu(arguments) || arguments[0].toTensor().scalar_type() == at::kBFloat16;
}
bool outside_onednn(Arguments arguments) {
  return on_the_cpu(arguments) && !convolves_in_onednn(c10::ArrayRef(arguments.data(), arguments.size()));
}
// A mask picks no element twice.
bool may_repeat_rows(Arguments arguments) {
  return std::ranges::any_of(arguments[1].toListRef(), [](const c10::IValue& index) {
    return index.isTensor() && index.toTensor().defined() && index.toTensor().scalar_type() != at::kBool;
  });
}
bool has_many_overlaps(Arguments arguments) {
  const std::vector<int64_t> window = arguments[1].toIntVector();
  const std::vector<int64_t> stride = arguments[2].toIntVector();
  constexpr int64_t kHarmlessOverlapsAnAxis = 3;
  return on_the_cpu(arguments) && !window.empty() && !stride.empty() &&
         std::ranges::max(window) > kHarmlessOverlapsAnAxis * std::ranges::min(stride);
}
bool on_the_cpu_or_by_maximum(Arguments arguments) { return on_the_cpu(arguments) || arguments[4].toInt() == 2; }

// A key's gradient takes one narrow addition for each head that shares it and each block of queries.
bool has_many_queries(Arguments arguments) {
  constexpr int64_t kBlock = 256;
  constexpr int64_t kHarmlessAdditions = 4;
  const at::Tensor& query = arguments[0].toTensor();
  return query.size(1) * ((query.size(2) + kBlock - 1) / kBlock) > kHarmlessAdditions * arguments[1].toTensor().size(1);
}

bool is_differentiated(Arguments arguments) {
  const auto is_tracked = [](const c10::IValue& value) { return value.isTensor() && value.toTensor().requires_grad(); };
  return at::GradMode::is_enabled() && std::ranges::any_of(arguments, is_tracked);
}

template <bool (*kIsNeeded)(Arguments)>
bool for_gradients(Arguments arguments) {
  return is_differentiated(arguments) && kIsNeeded(arguments);
}

// The result is also false if autocast has yet to see the call, because autocast then makes the call again.
bool runs_narrow(const c10::OperatorHandle& op, Arguments arguments) {
  const at::Tensor& first = arguments[0].toTensor();
  if (!first.defined() || first.layout() != at::kStrided || first.is_nested()) return false;
  const c10::DeviceType device = first.device().type();
  if (!(first.is_cpu() || first.is_cuda()) ||
      (at::autocast::is_autocast_enabled(device) &&
       op.hasKernelForDispatchKey(at::autocast::get_autocast_dispatch_key_from_device_type(device)))) {
    return false;
  }
  return is_narrow(first.scalar_type());
}

template <bool (*kIsNeeded)(Arguments)>
void run_in_fp32(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Arguments arguments = top_of(*stack, op.schema().arguments().size());
  if (!runs_narrow(op, arguments) || !kIsNeeded(arguments)) {
    pass_on(kSpareDispatchKey, op, keys, stack);
    return;
  }
  const at::Tensor first = arguments[0].toTensor();
  call_in(at::kFloat, kSpareDispatchKey, op, stack);
  const std::span<c10::IValue> result = top_of(*stack, op.schema().returns().size()).first(1);
  if (op.schema().is_mutable()) {
    result[0] = first.copy_(result[0].toTensor());
  } else {
    cast_all(result, first.scalar_type());
  }
}

void run_backward_in_fp32(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Arguments arguments = top_of(*stack, op.schema().arguments().size());
  const bool is_needed = runs_narrow(op, arguments) && is_differentiated(arguments);
  pass_on(kSpareDispatchKey, op, keys, stack);
  if (is_needed && stack->back().toTensor().grad_fn()) give_backward_in_fp32(stack->back().toTensor());
}

// On the CPU each time step may use the weights once more, and autograd adds up those gradients.
void sum_over_time_in_fp32(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const std::span<c10::IValue> arguments = top_of(*stack, op.schema().arguments().size());
  if (at::GradMode::is_enabled() && on_the_cpu(arguments) && !at::autocast::is_autocast_enabled(at::kCPU)) {
    c10::IValue& given = arguments[op.schema().argumentIndexWithName("params").value_or(0)];
    Tensors weights = given.toTensorVector();
    for (at::Tensor& weight : weights) {
      if (is_narrow(weight.scalar_type()) && weight.requires_grad()) weight = standing_in_for(widened(weight), weight);
    }
    given = weights;
  }
  pass_on(kSpareDispatchKey, op, keys, stack);
}

// A mask may hide all keys from a query with a huge finite number. The CPU's flash kernel then loses the number of
// those keys in its logsumexp, and makes that query's gradients as many times too large. The plain formula does not.
void attend_by_formula_if_a_row_is_hidden(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                          torch::jit::Stack* stack) {
  constexpr double kSwampsTheLogsumexp = -1e5;
  OperatorCall call(op, keys, *stack);
  at::Tensor mask = call.argument("attn_mask")->toOptional<at::Tensor>().value_or(at::Tensor());
  const auto has_a_hidden_row = [&] {
    const at::Tensor largest = mask.detach().amax(-1).to(at::kDouble);
    return largest.lt(kSwampsTheLogsumexp).logical_and(largest.isfinite()).any().item<bool>();
  };
  if (!mask.defined() || !mask.is_floating_point() || !mask.is_cpu() || mask.numel() == 0 ||
      at::autocast::is_autocast_enabled(at::kCPU) || !is_differentiated(call.arguments()) || !has_a_hidden_row()) {
    pass_on(kSpareDispatchKey, op, keys, stack);
    return;
  }
  if (std::exchange(*call.argument("is_causal"), false).toBool()) {
    const auto length = [&](const char* name) { return call.argument(name)->toTensor().size(-2); };
    *call.argument("attn_mask") = mask.where(at::ones({length("query"), length("key")}, at::kBool).tril(), -INFINITY);
  }
  const at::Tensor result = attention_by_formula(call);
  torch::jit::drop(*stack, op.schema().arguments().size());
  stack->emplace_back(result);
}

// A clamp to an epsilon guards a division, as in normalize, but fp16 rounds the usual ones to 0.
void keep_bound_positive(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  constexpr double kLeastInFp16 = 0x1p-24;
  const std::span<c10::IValue> arguments = top_of(*stack, op.schema().arguments().size());
  const at::Tensor& input = arguments[0].toTensor();
  c10::IValue& bound = arguments[1];
  if (input.defined() && input.scalar_type() == at::kHalf && bound.isDouble() && bound.toDouble() > 0)
    bound = std::max(bound.toDouble(), kLeastInFp16);
  pass_on(kSpareDispatchKey, op, keys, stack);
}

void keep_statistics_finite(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Arguments arguments = top_of(*stack, op.schema().arguments().size());
  Tensors statistics;
  for (const c10::IValue& each : arguments.subspan(3, 2)) {
    // The graph saves the statistics, so these writes must not change their versions.
    if (each.isTensor() && each.toTensor().defined()) statistics.push_back(unversioned(each.toTensor()));
  }
  const bool is_needed = arguments[5].toBool() && statistics.size() == 2 && !RollbackScope::is_open();
  const at::Tensor before = is_needed ? at::stack(statistics) : at::Tensor();
  pass_on(kSpareDispatchKey, op, keys, stack);
  if (!is_needed) return;
  const at::Tensor after = at::stack(statistics);
  const at::Tensor are_finite = after.mul(0).sum().eq(0);
  StatisticsWatch::note(are_finite);
  const at::Tensor kept = after.where(are_finite, before);
  statistics[0].copy_(kept[0]);
  statistics[1].copy_(kept[1]);
}

struct AnyPrecisionRules {
  AnyPrecisionRules() {
    constexpr c10::DispatchKey kKey = kSpareDispatchKey;
    // A process may hold two copies of this library.
    if (!c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kKey))
      others.fallback(torch::CppFunction::makeFallthrough());
    add_rule<run_in_fp32<always>>(aten, kKey, kResultsOnAnyDevice);
    add_rule<run_in_fp32<accumulates>>(aten, kKey, kPuts);
    add_rule<run_in_fp32<are_of_one_type>>(aten, kKey, std::array{"cosine_similarity"});
    add_rule<run_in_fp32<on_the_cpu>>(aten, kKey, kResultsOnTheCpu);
    add_rule<run_in_fp32<on_the_cpu_or_in_bf16>>(aten, kKey, kFourierTransforms);
    add_rule<run_backward_in_fp32>(aten, kKey, kLookups);
    add_rule<run_in_fp32<for_gradients<always>>>(aten, kKey, kGradientsOnAnyDevice);
    add_rule<run_in_fp32<for_gradients<on_the_cpu>>>(aten, kKey, kGradientsOnTheCpu);
    add_rule<run_in_fp32<for_gradients<outside_onednn>>>(aten, kKey, std::array{"convolution", "_convolution"});
    add_rule<run_in_fp32<for_gradients<on_the_cpu_or_by_maximum>>>(aten, kKey, std::array{"_embedding_bag"});
    add_rule<run_in_fp32<for_gradients<has_many_queries>>>(aten, kKey,
                                                           std::array{"_scaled_dot_product_flash_attention_for_cpu"});
    add_rule<run_in_fp32<for_gradients<may_repeat_rows>>>(aten, kKey,
                                                          std::array{"index.Tensor", "_unsafe_index.Tensor"});
    add_rule<run_in_fp32<for_gradients<has_many_overlaps>>>(
        aten, kKey, std::array{"avg_pool2d", "max_pool2d_with_indices", "max_pool3d_with_indices"});
    add_rule<sum_over_time_in_fp32>(aten, kKey, kRnns);
    add_rule<attend_by_formula_if_a_row_is_hidden>(aten, kKey, std::array{"scaled_dot_product_attention"});
    add_rule<keep_bound_positive>(aten, kKey, std::array{"clamp", "clamp_", "clamp_min", "clamp_min_"});
    add_rule<keep_statistics_finite>(aten, kKey, std::array{"batch_norm"});
  }

  torch::Library others{torch::Library::IMPL, "_", kSpareDispatchKey, __FILE__, __LINE__};
  torch::Library aten{torch::Library::IMPL, "aten", kSpareDispatchKey, __FILE__, __LINE__};
};

}  // namespace

void register_rules_for_any_precision() { static const AnyPrecisionRules rules; }

}  // namespace ampguard::internal
