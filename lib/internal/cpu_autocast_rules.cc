#include "ampguard/internal/cpu_autocast_rules.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>
#include <torch/library.h>

#include <initializer_list>

#include "ampguard/internal/precision.h"

namespace ampguard::internal {
namespace {

constexpr c10::DispatchKey kKey = c10::DispatchKey::AutocastCPU;

// Debug info rather than a thread_local, because at::ThreadLocalState carries it to other threads together with
// the rest of the autocast state. LibTorch itself never reads this kind.
struct InsideOurGuard final : c10::DebugInfoBase {};

bool inside_our_guard() {
  const c10::DebugInfoBase* info = c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PRODUCER_INFO);
  return dynamic_cast<const InsideOurGuard*>(info) != nullptr;
}

at::Tensor cast(const at::Tensor& tensor, at::ScalarType type) {
  const bool eligible =
      tensor.defined() && tensor.is_cpu() && (tensor.scalar_type() == at::kFloat || is_narrow(tensor.scalar_type()));
  return eligible ? tensor.to(type) : tensor;
}

void call_in(at::ScalarType type, const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (!inside_our_guard()) {
    // Exactly what happens when no rule is registered.
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
    return;
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(kKey);
  for (size_t index = stack->size() - op.schema().arguments().size(); index < stack->size(); ++index) {
    c10::IValue& argument = (*stack)[index];
    if (argument.isTensor()) {
      argument = cast(argument.toTensor(), type);
    } else if (argument.isTensorList()) {
      std::vector<at::Tensor> tensors = argument.toTensorVector();
      for (at::Tensor& tensor : tensors) tensor = cast(tensor, type);
      argument = tensors;
    }
  }
  op.callBoxed(stack);
}

void call_narrow(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  call_in(at::autocast::get_autocast_dtype(at::kCPU), op, keys, stack);
}

void call_wide(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  call_in(at::kFloat, op, keys, stack);
}

template <c10::BoxedKernel::BoxedKernelFunction_withDispatchKeys* kRule>
void add_rule(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    // A LibTorch that has a rule of its own keeps it.
    const auto op = c10::Dispatcher::singleton().findSchema(torch::jit::parseName(std::string("aten::") + name));
    if (op && !op->hasKernelForDispatchKey(kKey))
      library.impl(name, torch::CppFunction::makeFromBoxedFunction<kRule>());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutocastCPU, library) {
  // Left alone, LibTorch picks oneDNN for an fp32 input and only then casts to a type that oneDNN may not have.
  add_rule<call_narrow>(
      library, {"lstm.input", "lstm.data", "gru.input", "gru.data", "rnn_tanh.input", "rnn_tanh.data", "rnn_relu.input",
                "rnn_relu.data", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"});
  add_rule<call_wide>(library, {"sum",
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
                                "erfinv"});
}

void enter_cpu_autocast_rules(std::optional<c10::DebugInfoGuard>& guard) {
  guard.emplace(c10::DebugInfoKind::PRODUCER_INFO, std::make_shared<InsideOurGuard>());
}

}  // namespace ampguard::internal
