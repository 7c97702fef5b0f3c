// Turns the keys of a checkpoint of version 1 into today's. No other code knows of the old keys.
#pragma once

#include "ampguard/core/types.h"

namespace ampguard::internal {

// `file` comes from a Trainer or a Checkpoint, and any other file is refused. Deferred tensors stay deferred.
NamedTensors from_version_1(const NamedTensors& file);

}  // namespace ampguard::internal
