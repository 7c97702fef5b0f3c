// A file holds only dense tensors, so a sparse one is packed into several: its values under its own key, and the rest
// under "sparse/<key>/". Nothing is coalesced or reordered on the way.
#pragma once

#include "ampguard/core/types.h"

namespace ampguard::internal {

NamedTensors with_sparse_packed(const NamedTensors& state);
// Throws if the parts do not make a valid tensor.
NamedTensors with_sparse_unpacked(const NamedTensors& packed);

}  // namespace ampguard::internal
