#pragma once

#include <vector>

#include "ampguard/base/types.h"
#include "ampguard/ranks/ranks.h"

namespace ampguard::internal {

// Collective. Makes those `buffers` that any rank changed from what they were `before` the same on all ranks again:
// floating ones the mean by `weights`, one for each rank, and others the first rank's that has a weight. A rank with
// no weight needs no `before`. A buffer that is sparse or complex, or whose size differs between ranks, is left alone.
void merge_buffers(Ranks& ranks, const Tensors& buffers, const Tensors& before, const std::vector<double>& weights);

}  // namespace ampguard::internal
