#include "ampguard/diagnose/internal/watch.h"

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <span>
#include <string_view>

#include "ampguard/core/internal/precision.h"
#include "ampguard/core/internal/scope_guard.h"
#include "kernels/ieee.h"

// RecordFunction::inputs() checks a field that only a LibTorch built without NDEBUG sets, and no release is.
#ifndef NDEBUG
#error "compile ampguard with NDEBUG, as LibTorch is"
#endif

namespace ampguard::internal {
namespace {

// A callback is a plain function pointer, so what it finds has to be global.
std::mutex one_watch_at_a_time;
std::mutex culprit_mutex;
std::optional<ForwardCulprit> first_culprit;
// recompute() keeps a copy of the callbacks with its thread state, and may call them after the watch has ended.
std::atomic<bool> watching = false;
// Operators inside others work on scratch memory, and mean nothing to the model's author.
thread_local int operator_depth = 0;

struct FiniteInputs : at::ObserverContext {
  Tensors tensors;
};

Tensors tensors_among(std::span<const c10::IValue> values) {
  Tensors tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
    if (value.isTensorList()) std::ranges::copy(value.toTensorVector(), std::back_inserter(tensors));
  }
  return tensors;
}

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
  const std::string_view name = call.name();
  if (const bool nested = operator_depth++ > 0;
      nested || !watching || name.find("empty") != std::string_view::npos || name.starts_with("aten::resize"))
    return nullptr;
  // An infinity that was asked for, as in a mask, is no accident.
  const auto asks_for_one = [](const c10::IValue& value) { return value.isDouble() && !is_finite(value.toDouble()); };
  auto inputs = std::make_unique<FiniteInputs>();
  inputs->tensors = tensors_among(std::span(call.inputs().data(), call.inputs().size()));
  const at::DisableRecordFunctionGuard unwatched;
  if (std::ranges::any_of(call.inputs(), asks_for_one) || !std::ranges::all_of(inputs->tensors, all_finite))
    return nullptr;
  return inputs;
}

void after_operator(const at::RecordFunction& call, at::ObserverContext* context) {
  --operator_depth;
  if (context == nullptr) return;
  const at::DisableRecordFunctionGuard unwatched;
  for (const at::Tensor& output : tensors_among(call.outputs())) {
    if (all_finite(output)) continue;
    const std::scoped_lock lock(culprit_mutex);
    if (!first_culprit) first_culprit = {call.name(), dynamic_cast<FiniteInputs&>(*context).tensors, output};
  }
}

}  // namespace

std::optional<ForwardCulprit> watch_forward(const std::function<void()>& forward) {
  const std::scoped_lock lock(one_watch_at_a_time);
  const at::CallbackHandle handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(before_operator, after_operator)
                                     .needsInputs(true)
                                     .needsOutputs(true)
                                     .scopes({at::RecordScope::FUNCTION}));
  const ScopeGuard stop([&] {
    watching = false;
    at::removeCallback(handle);
    first_culprit.reset();
  });
  watching = true;
  forward();
  return first_culprit;
}

}  // namespace ampguard::internal
