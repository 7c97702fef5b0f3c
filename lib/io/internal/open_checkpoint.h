// An OpenCheckpoint is a checkpoint file whose checksum has been verified, and whose tensors are still on the disk.
#pragma once

#include <filesystem>

#include "ampguard/core/types.h"

namespace ampguard::internal {

struct OpenCheckpoint {
  NamedTensors tensors;  // The tensors are deferred.
  uint64_t checksum = 0;
};

// Throws CheckpointError.
OpenCheckpoint open_checkpoint(const std::filesystem::path& path);

}  // namespace ampguard::internal
