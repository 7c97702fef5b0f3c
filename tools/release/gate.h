#pragma once

#include <filesystem>
#include <iosfwd>
#include <string>
#include <vector>

namespace ampguard::gate {

// tools/gate, on the tree at `root`. Returns 0 to release, 1 to block, and 2 for wrong usage or unreadable input.
int run_gate(const std::filesystem::path& root, const std::vector<std::string>& arguments, std::ostream& out,
             std::ostream& errors);

}  // namespace ampguard::gate
