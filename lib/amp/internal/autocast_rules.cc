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

// LibTorch's own lists for CUDA, so that the CPU follows them in each release.
#define AMPGUARD_OPERATOR(name, ...) #name __VA_OPT__("." #__VA_ARGS__),
constexpr std::array kInNarrow = {AT_FORALL_LOWER_PRECISION_FP(AMPGUARD_OPERATOR)};
constexpr std::array kInFp32 = {AT_FORALL_FP32(AMPGUARD_OPERATOR)
                                    AT_FORALL_FP32_SET_OPT_DTYPE(AMPGUARD_OPERATOR) "norm.Scalar",
                                "norm.ScalarOpt_dim", "norm.names_ScalarOpt_dim"};
constexpr std::array kInWidest = {AT_FORALL_PROMOTE(AMPGUARD_OPERATOR)};
#undef AMPGUARD_OPERATOR

// Older releases leave it out of that list.
constexpr std::array kRmsNorm = {"rms_norm"};

// These want one type too. They run under LibTorch's CPU autocast, which widens less, so they have to run under ours.
constexpr std::array kAlsoInWidest = {
    "index_add",   "index_copy",         "index_reduce", "lerp.Scalar", "lerp.Tensor", "masked_scatter", "put",
    "scatter.src", "scatter_reduce.two", "inner",        "heaviside",   "isclose",     "allclose"};
constexpr std::array kInTheirTargetsType = {"index_add_",   "index_copy_",  "index_put_",          "index_reduce_",
                                            "lerp_.Scalar", "lerp_.Tensor", "masked_scatter_",     "put_",
                                            "scatter_.src", "scatter_add_", "scatter_reduce_.two", "addmm_",
                                            "addmv_",       "baddbmm_"};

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

bool is_eligible(const at::Tensor& tensor) {
  return tensor.defined() && (tensor.scalar_type() == at::kFloat || is_narrow(tensor.scalar_type()));
}

void cast_all(std::span<c10::IValue> values, at::ScalarType type) {
  const auto cast = [&](const at::Tensor& tensor) { return is_eligible(tensor) ? tensor.to(type) : tensor; };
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

using Arguments = std::span<const c10::IValue>;
// The type to run an operator in, or none to leave it alone.
using Policy = std::optional<at::ScalarType> (*)(Arguments);

std::optional<at::ScalarType> narrow(Arguments /*arguments*/) { return at::autocast::get_autocast_dtype(at::kCPU); }
std::optional<at::ScalarType> fp32(Arguments /*arguments*/) { return at::kFloat; }

std::optional<at::ScalarType> widest(Arguments arguments) {
  std::optional<at::ScalarType> type;
  for (const c10::IValue& argument : arguments) {
    if (!argument.isTensor() || !is_eligible(argument.toTensor())) continue;
    type = c10::promoteTypes(type.value_or(argument.toTensor().scalar_type()), argument.toTensor().scalar_type());
  }
  return type;
}

std::optional<at::ScalarType> of_target(Arguments arguments) {
  const at::Tensor& target = arguments.front().toTensor();
  return is_eligible(target) ? std::optional(target.scalar_type()) : std::nullopt;
}

template <DispatchKey kKey, Policy kPolicy>
void rule(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto type = guarded_keys().has(kKey) ? kPolicy(top_of(*stack, op.schema().arguments().size())) : std::nullopt;
  if (type) {
    call_in(*type, kKey, op, stack);
  } else {
    pass_on(kKey, op, keys, stack);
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
  constexpr DispatchKey kCpu = DispatchKey::AutocastCPU;
  // Left alone, LibTorch picks oneDNN for an fp32 input and only then casts to a type that oneDNN may not have.
  add_rule<rule<kCpu, narrow>>(library, kCpu, kRnns);
  add_rule<rule<kCpu, narrow>>(library, kCpu, kInNarrow);
  add_rule<rule<kCpu, fp32>>(library, kCpu, kInFp32);
  add_rule<rule<kCpu, fp32>>(library, kCpu, kRmsNorm);
  add_rule<rule<kCpu, widest>>(library, kCpu, kInWidest);
  add_rule<rule<kCpu, widest>>(library, kCpu, kAlsoInWidest);
  add_rule<rule<kCpu, of_target>>(library, kCpu, kInTheirTargetsType);
}

TORCH_LIBRARY_IMPL(aten, AutocastCUDA, library) {
  add_rule<cuda_rnn_rule>(library, DispatchKey::AutocastCUDA, kRnns);
  add_rule<rule<DispatchKey::AutocastCUDA, fp32>>(library, DispatchKey::AutocastCUDA, kRmsNorm);
}

void enter_autocast_rules(c10::DeviceType device, std::optional<c10::DebugInfoGuard>& guard) {
  auto open = std::make_shared<OpenGuards>();
  open->keys = guarded_keys().add(at::autocast::get_autocast_dispatch_key_from_device_type(device));
  guard.emplace(c10::DebugInfoKind::PRODUCER_INFO, std::move(open));
}

}  // namespace ampguard::internal
