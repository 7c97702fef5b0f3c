// On a GPU, an index that is out of range is a device-side assert, after which the process cannot use that GPU. A
// replay may meet such an index, and a shrunken batch may make one, so it is looked for on the CPU first.
#pragma once

#include "ampguard/core/internal/libtorch_private_dispatch.h"

namespace ampguard::internal {

// Throws the CPU's error if the call would read or write outside a tensor.
void check_bounds(const OperatorCall& call);

}  // namespace ampguard::internal
