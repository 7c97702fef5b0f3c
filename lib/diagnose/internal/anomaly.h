// Anomaly detection that can tell a scale that is too high from a fault in the model.
#pragma once

#include "ampguard/core/types.h"

namespace ampguard::internal {

// After a backward pass that kept its graph. If that left a non-finite gradient, repeats it on the unscaled `loss`
// without touching any gradient. Says what went wrong if that is non-finite too, and is otherwise empty.
std::string find_anomaly(const at::Tensor& loss, const Tensors& parameters);

}  // namespace ampguard::internal
