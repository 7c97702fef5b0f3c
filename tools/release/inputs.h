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

// Through a rename, so that a reader never sees half of it.
void write_file(const std::filesystem::path& path, const std::string& content);

// Each place is a folder, an archive or one file. Takes *.xml, bench*.json and archives at any depth, and follows
// links.
void read_results(Results& results, const std::vector<std::filesystem::path>& places);

}  // namespace ampguard::gate
