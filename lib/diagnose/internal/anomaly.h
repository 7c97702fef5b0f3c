// This anomaly detection can tell a loss scale that is too high from a bug in the model.
#pragma once

#include "ampguard/core/types.h"

namespace ampguard::internal {

// Call this after a backward pass that kept its graph. If a gradient is not finite, the pass is repeated on the
// unscaled `loss`, without touching any gradient. Returns what went wrong if that pass is not finite either, and
// otherwise "".
std::string find_anomaly(const at::Tensor& loss, const Tensors& parameters);

}  // namespace ampguard::internal
