#include "ampguard/nn/internal/script_watch.h"

#include <ATen/record_function.h>

#include <algorithm>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/scope_guard.h"

namespace ampguard::internal {
namespace {

thread_local std::vector<c10::IValue>* called_scripts = nullptr;

// A ScriptModule's own calls have no name.
std::unique_ptr<at::ObserverContext> note_script(const at::RecordFunction& call) {
  if (called_scripts != nullptr && *call.name() != '\0' && !call.inputs().empty() && call.inputs().front().isObject())
    called_scripts->push_back(call.inputs().front());
  return nullptr;
}

bool holds_any(const c10::IValue& value, const std::unordered_set<const void*>& tensors) {
  if (value.isTensor()) return tensors.contains(identity_of(value.toTensor()));
  return value.isModule() && std::ranges::any_of(value.toObjectRef().slots(),
                                                 [&](const c10::IValue& slot) { return holds_any(slot, tensors); });
}

}  // namespace

void refuse_bare_scripts(const Tensors& trained, const std::function<void()>& work) {
  std::vector<c10::IValue> called;
  {
    const ScopeGuard stop([outer = std::exchange(called_scripts, &called),
                           handle = at::addThreadLocalCallback(at::RecordFunctionCallback(note_script)
                                                                   .needsInputs(true)
                                                                   .scopes({at::RecordScope::TORCHSCRIPT_FUNCTION}))] {
      at::removeCallback(handle);
      called_scripts = outer;
    });
    work();
  }
  if (called.empty()) return;
  std::unordered_set<const void*> identities;
  for (const at::Tensor& parameter : trained) identities.insert(identity_of(parameter));
  TORCH_CHECK(std::ranges::none_of(called, [&](const c10::IValue& script) { return holds_any(script, identities); }),
              "ampguard: the loss function calls the TorchScript module that is being trained directly, so the Trainer "
              "cannot see its modes, buffers or BatchNorm. Put it into an ampguard::ScriptModule, and call that.");
}

}  // namespace ampguard::internal
