// From a part that holds everything to a file, and back. Both are collective.
#pragma once

#include <filesystem>

#include "ampguard/checkpoint/internal/state.h"
#include "ampguard/ranks/internal/meetings.h"

namespace ampguard::internal {

void save_file(const std::filesystem::path& path, Meetings& meetings, Part& whole);
// Throws CheckpointError on every rank, and has then changed nothing.
LoadReport load_file(const std::filesystem::path& path, Meetings& meetings, Part& whole, const LoadOptions& options);

}  // namespace ampguard::internal
