// What the gate asks of the machine and the tree that it runs in.
#pragma once

#include <filesystem>
#include <string>

#include "tools/release/verdict.h"

namespace ampguard::gate {

// Results with the tree's digest and an empty entry for each of its cases.
Results describe_tree(const std::filesystem::path& root);

std::string commit_of(const std::filesystem::path& root);

// Asks the driver. Empty if there is a GPU.
std::string gpu_obstacle();

// Builds and runs the cases with Bazel, uncached, reads their results and keeps a copy in `keep`.
void run_cases(Results& results, const std::filesystem::path& root, const Rules& rules,
               const std::filesystem::path& keep);

}  // namespace ampguard::gate
