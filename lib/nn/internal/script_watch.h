// Finds a TorchScript module that is trained without a ScriptModule, whose modes and buffers a Trainer could not see.
#pragma once

#include <functional>

#include "ampguard/core/types.h"

namespace ampguard::internal {

// Runs `work`, and then throws if it has directly called a script that holds one of `trained`.
void refuse_bare_scripts(const Tensors& trained, const std::function<void()>& work);

}  // namespace ampguard::internal
