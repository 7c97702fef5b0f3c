// Finds the first operator of a forward pass that makes non-finite values of finite ones.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "ampguard/types.h"

namespace ampguard::internal {

struct ForwardCulprit {
  std::string operation;
  Tensors inputs;
  at::Tensor output;
};

// Watches the operators that `forward` calls itself, here and on threads that get this one's at::ThreadLocalState.
std::optional<ForwardCulprit> watch_forward(const std::function<void()>& forward);

}  // namespace ampguard::internal
