// observe_calls() shows a function each operator, or each TorchScript function, that this thread calls during some
// work.
//
//   observe_calls<at::RecordScope::FUNCTION>([&](const at::RecordFunction& call) { ++counts[call.name()]; }, work);
#pragma once

#include <ATen/record_function.h>

#include <functional>
#include <utility>

#include "ampguard/core/internal/scope_guard.h"

namespace ampguard::internal {

template <at::RecordScope kScope>
void observe_calls(const std::function<void(const at::RecordFunction&)>& observer, const std::function<void()>& work) {
  // LibTorch's callback is a plain function pointer, and copies of it may run later or on other threads.
  static thread_local const std::function<void(const at::RecordFunction&)>* current = nullptr;
  const auto on_call = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    if (current != nullptr) (*current)(call);
    return nullptr;
  };
  const at::CallbackHandle handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(on_call).needsInputs(true).scopes({kScope}));
  const ScopeGuard stop([handle, outer = std::exchange(current, &observer)] {
    at::removeCallback(handle);
    current = outer;
  });
  work();
}

}  // namespace ampguard::internal
