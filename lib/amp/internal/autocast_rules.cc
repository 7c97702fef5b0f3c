#include "ampguard/amp/internal/autocast_rules.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <array>
#include <span>

#include "ampguard/base/internal/libtorch_private.h"
#include "ampguard/base/internal/precision.h"

namespace ampguard::internal {
namespace {

using c10::DispatchKey;

constexpr std::array kRnns = {"lstm.input",     "lstm.data",     "gru.input",      "gru.data",
                              "rnn_tanh.input", "rnn_tanh.data", "rnn_relu.input", "rnn_relu.data"};
constexpr std::array kRnnCells = {"lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"};
constexpr std::array kInFp32 = {"sum",
                                "sum.dim_IntList",
                                "cumsum",
                                "cumprod",
                                "logsumexp",
                                "softmax.int",
                                "log_softmax.int",
                                "softplus",
                                "layer_norm",
                                "native_layer_norm",
                                "rms_norm",
                                "group_norm",
                                "norm.Scalar",
                                "norm.ScalarOpt_dim",
                                "frobenius_norm.dim",
                                "linalg_vector_norm",
                                "linalg_matrix_norm",
                                "linalg_matrix_norm.str_ord",
                                "renorm",
                                "dist",
                                "pdist",
                                "cosine_similarity",
                                "pow.Scalar",
                                "pow.Tensor_Scalar",
                                "pow.Tensor_Tensor",
                                "exp",
                                "expm1",
                                "log",
                                "log2",
                                "log10",
                                "log1p",
                                "reciprocal",
                                "rsqrt",
                                "acos",
                                "asin",
                                "cosh",
                                "sinh",
                                "tan",
                                "erfinv"};

// Debug info rather than a thread_local, because at::ThreadLocalState carries it to other threads together with
// the rest of the autocast state. LibTorch itself never reads this kind.
struct OpenGuards final : c10::DebugInfoBase {
  c10::DispatchKeySet keys;
};

c10::DispatchKeySet guarded_keys() {
  const auto* open = dynamic_cast<const OpenGuards*>(c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PRODUCER_INFO));
  return open != nullptr ? open->keys : c10::DispatchKeySet();
}

std::span<c10::IValue> top_of(torch::jit::Stack& stack, size_t count) { return std::span(stack).last(count); }

void cast_all(std::span<c10::IValue> values, at::ScalarType type) {
  const auto cast = [&](const at::Tensor& tensor) {
    const bool eligible = tensor.defined() && (tensor.scalar_type() == at::kFloat || is_narrow(tensor.scalar_type()));
    return eligible ? tensor.to(type) : tensor;
  };
  for (c10::IValue& value : values) {
    if (value.isTensor()) {
      value = cast(value.toTensor());
    } else if (value.isTensorList()) {
      std::vector<at::Tensor> tensors = value.toTensorVector();
      for (at::Tensor& tensor : tensors) tensor = cast(tensor);
      value = tensors;
    }
  }
}

// Exactly what happens when no rule is registered.
void pass_on(DispatchKey key, const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key), stack);
}

void call_in(at::ScalarType type, DispatchKey key, const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  without_dispatch_key(key, [&] {
    cast_all(top_of(*stack, op.schema().arguments().size()), type);
    op.callBoxed(stack);
  });
}

template <bool kNarrow>
void cpu_rule(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (guarded_keys().has(DispatchKey::AutocastCPU)) {
    call_in(kNarrow ? at::autocast::get_autocast_dtype(at::kCPU) : at::kFloat, DispatchKey::AutocastCPU, op, stack);
  } else {
    pass_on(DispatchKey::AutocastCPU, op, keys, stack);
  }
}

// LibTorch runs cuDNN's RNNs in fp16 even under bf16 autocast, where no loss scale keeps their gradients from
// vanishing. They run in their weights' own type instead, which also keeps the weights in cuDNN's layout.
void cuda_rnn_rule(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (!guarded_keys().has(DispatchKey::AutocastCUDA) || at::autocast::get_autocast_dtype(at::kCUDA) != at::kBFloat16) {
    pass_on(DispatchKey::AutocastCUDA, op, keys, stack);
    return;
  }
  const c10::IValue& weights =
      top_of(*stack, op.schema().arguments().size())[*op.schema().argumentIndexWithName("params")];
  call_in(weights.toTensorVector().at(0).scalar_type(), DispatchKey::AutocastCUDA, op, stack);
  cast_all(top_of(*stack, op.schema().returns().size()), at::kBFloat16);
}

template <c10::BoxedKernel::BoxedKernelFunction_withDispatchKeys* kRule>
void add_rule(torch::Library& library, DispatchKey key, std::span<const char* const> names) {
  for (const char* name : names) {
    const std::string full = c10::str("aten::", name);
    const size_t dot = std::min(full.find('.'), full.size());
    const auto op =
        c10::Dispatcher::singleton().findSchema({full.substr(0, dot), full.substr(std::min(dot + 1, full.size()))});
    // A LibTorch that has a rule of its own keeps it.
    if (op && !op->hasKernelForDispatchKey(key)) library.impl(name, torch::CppFunction::makeFromBoxedFunction<kRule>());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutocastCPU, library) {
  // Left alone, LibTorch picks oneDNN for an fp32 input and only then casts to a type that oneDNN may not have.
  add_rule<cpu_rule<true>>(library, DispatchKey::AutocastCPU, kRnns);
  add_rule<cpu_rule<true>>(library, DispatchKey::AutocastCPU, kRnnCells);
  add_rule<cpu_rule<false>>(library, DispatchKey::AutocastCPU, kInFp32);
}

TORCH_LIBRARY_IMPL(aten, AutocastCUDA, library) { add_rule<cuda_rnn_rule>(library, DispatchKey::AutocastCUDA, kRnns); }

void enter_autocast_rules(c10::DeviceType device, std::optional<c10::DebugInfoGuard>& guard) {
  auto open = std::make_shared<OpenGuards>();
  open->keys = guarded_keys().add(at::autocast::get_autocast_dispatch_key_from_device_type(device));
  guard.emplace(c10::DebugInfoKind::PRODUCER_INFO, std::move(open));
}

}  // namespace ampguard::internal
