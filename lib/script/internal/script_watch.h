// Warns of a TorchScript module that is trained without a ScriptModule, which nothing else would show.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include <string_view>

#include "ampguard/base/internal/on_exit.h"

namespace ampguard::internal {

// On this thread, while the result lives. A ScriptModule's own calls have no name.
[[nodiscard]] inline OnExit watch_for_bare_scripts() {
  const auto on_call = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    if (std::string_view(call.name()) == "forward" && at::GradMode::is_enabled()) {
      TORCH_WARN(
          "ampguard: the loss function calls a TorchScript module directly, so the Trainer cannot see its modes, "
          "buffers or BatchNorm. Put it into an ampguard::ScriptModule, and call that.");
    }
    return nullptr;
  };
  return OnExit([handle = at::addThreadLocalCallback(at::RecordFunctionCallback(on_call).scopes(
                     {at::RecordScope::TORCHSCRIPT_FUNCTION}))] { at::removeCallback(handle); });
}

}  // namespace ampguard::internal
