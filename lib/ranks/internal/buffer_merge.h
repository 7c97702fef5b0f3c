#pragma once

#include <vector>

#include "ampguard/buffers/internal/rule_book.h"
#include "ampguard/ranks/ranks.h"

namespace ampguard::internal {

// Collective. Makes the buffers that any rank changed from what they were `before` the same on all ranks again, each by
// its rule. `weights` has one for each rank, and a rank with no weight does not count and needs no `before`. A buffer
// that is sparse or complex, or whose size differs between ranks, is left alone.
void merge_buffers(Ranks& ranks, RuleBook& rules, const Tensors& before, const std::vector<double>& weights);

}  // namespace ampguard::internal
