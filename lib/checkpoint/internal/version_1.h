// Turns the keys of a checkpoint of version 1 into today's. No other code knows of the old keys.
#pragma once

#include "ampguard/core/types.h"

namespace ampguard::internal {

// It takes a Trainer's file or a Checkpoint's, and leaves deferred tensors so. Throws for any other file.
NamedTensors from_version_1(const NamedTensors& file);

}  // namespace ampguard::internal
