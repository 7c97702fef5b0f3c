// From a part that holds everything to a file, and back. All of these but open_state() are collective.
#pragma once

#include <filesystem>

#include "ampguard/core/internal/state.h"
#include "ampguard/distributed/internal/control_plane.h"
#include "ampguard/io/internal/open_checkpoint.h"

namespace ampguard::internal {

void save_file(const std::filesystem::path& path, ControlPlane& control_plane, Part& whole);
// Throws CheckpointError on every rank, and has then changed nothing.
LoadReport load_file(const std::filesystem::path& path, ControlPlane& control_plane, Part& whole,
                     const LoadOptions& options);
// A file of any version, under today's keys.
OpenCheckpoint open_state(const std::filesystem::path& path);

}  // namespace ampguard::internal
