// Many small tensors as one, so that ATen's operators take one launch for all of them.
#pragma once

#include <functional>
#include <vector>

#include "ampguard/core/types.h"

namespace ampguard::internal {

// Dense tensors, flattened and end to end. Each that is not of this type and on this device takes a launch of its own.
at::Tensor pack(const Tensors& tensors, const at::TensorOptions& options);
// The way back, not through their version counters.
void unpack(const at::Tensor& packed, const Tensors& tensors);

// `update` writes its first argument element by element, and may read both. On a GPU it is given packs of the pairs,
// so the number of calls follows the bytes and not the tensors. A pair is dense, and of one shape and device.
void update_in_packs(const std::vector<std::pair<at::Tensor, at::Tensor>>& pairs,
                     const std::function<void(const at::Tensor& target, const at::Tensor& source)>& update);

}  // namespace ampguard::internal
