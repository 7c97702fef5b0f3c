// What the gate does on the machine that it runs on.
#pragma once

#include <filesystem>
#include <string>

#include "tools/release/rules.h"
#include "tools/release/tree.h"

namespace ampguard::gate {

// Asks the driver. Empty if there is a GPU.
std::string gpu_obstacle();

// Builds and runs the cases and tests with Bazel, uncached. All that the verdict rests on is left in `keep`, so that
// judging that folder again gives the same one, also if this run is killed.
void run_suite(const Tree& tree, const Rules& rules, const std::filesystem::path& keep);

}  // namespace ampguard::gate
