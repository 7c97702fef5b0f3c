// The callback that sees a window's true gradients.
#pragma once

#include "ampguard/train/internal/setup.h"

namespace ampguard::internal {

// Collective. It divides the gradients of `holders` by the scale and by `count`, and calls before_step if they are
// finite on every rank.
void show_gradients(Setup& setup, const Tensors& holders, double count, Transaction& inspection);

}  // namespace ampguard::internal
