// Mistakes of set-up after which a run would seem to train, and would not train what the program means it to.
#pragma once

#include "ampguard/train/internal/setup.h"

namespace ampguard::internal {

// It looks at a loss before its backward pass, and throws if the graph shows the optimizer of another model, or a
// tensor that was assigned to a layer in place of a registered parameter.
void refuse_untrained_weights(const Setup& setup, const at::Tensor& loss, const Batch& batch);

}  // namespace ampguard::internal
