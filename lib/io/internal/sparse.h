// Sparse tensors as dense ones, which are all that a file holds: the values under the tensor's own key, and the rest
// under "sparse/<key>/". Nothing is merged or reordered on the way.
#pragma once

#include "ampguard/core/types.h"

namespace ampguard::internal {

NamedTensors with_sparse_packed(const NamedTensors& state);
// Throws if the parts do not make a valid tensor.
NamedTensors with_sparse_unpacked(const NamedTensors& packed);

}  // namespace ampguard::internal
