// Finds and reads result files.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

#include "tools/release/results.h"

namespace ampguard::gate {

inline constexpr size_t kMaxFileBytes = size_t{64} << 20;
inline constexpr size_t kMaxTotalBytes = size_t{2} << 30;

// Throws if it cannot be read or is over kMaxFileBytes.
std::string read_file(const std::filesystem::path& path);

// Each place is a folder, a .tar.gz from the bundle, or one file. Takes *.xml, bench*.json and *.tar.gz at any
// depth. A file that has the same bytes as an earlier one is a copy rather than another run, and counts once.
void read_results(Results& results, const std::vector<std::filesystem::path>& places);

}  // namespace ampguard::gate
