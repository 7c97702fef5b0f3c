// A rule is a boxed kernel that stands between a caller and one of ATen's operators. These helpers write and register
// rules.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <array>
#include <span>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/precision.h"

namespace ampguard::internal {

using Arguments = std::span<const c10::IValue>;

inline constexpr std::array kRnns = {"lstm.input",     "lstm.data",     "gru.input",      "gru.data",
                                     "rnn_tanh.input", "rnn_tanh.data", "rnn_relu.input", "rnn_relu.data"};

inline std::span<c10::IValue> top_of(torch::jit::Stack& stack, size_t count) { return std::span(stack).last(count); }

inline bool is_eligible(const at::Tensor& tensor) {
  return tensor.defined() && (tensor.scalar_type() == at::kFloat || is_narrow(tensor.scalar_type()));
}

inline void cast_all(std::span<c10::IValue> values, at::ScalarType type) {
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

// Does exactly what the dispatcher does when no rule is registered.
inline void pass_on(c10::DispatchKey key, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key), stack);
}

inline void call_in(at::ScalarType type, c10::DispatchKey key, const c10::OperatorHandle& op,
                    torch::jit::Stack* stack) {
  without_dispatch_key(key, [&] {
    cast_all(top_of(*stack, op.schema().arguments().size()), type);
    op.callBoxed(stack);
  });
}

template <c10::BoxedKernel::BoxedKernelFunction_withDispatchKeys* kRule>
void add_rule(torch::Library& library, c10::DispatchKey key, std::span<const char* const> names) {
  for (const char* name : names) {
    const std::string full = c10::str("aten::", name);
    const size_t dot = std::min(full.find('.'), full.size());
    const auto op =
        c10::Dispatcher::singleton().findSchema({full.substr(0, dot), full.substr(std::min(dot + 1, full.size()))});
    // A LibTorch that has a rule of its own keeps it.
    if (op && !op->hasKernelForDispatchKey(key)) library.impl(name, torch::CppFunction::makeFromBoxedFunction<kRule>());
  }
}

// Registers the rules of any_precision_rules.cc, which hold under with_spare_dispatch_key(). Only the first call does
// anything.
void register_rules_for_any_precision();

}  // namespace ampguard::internal
