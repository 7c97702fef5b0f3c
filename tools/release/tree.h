// The sources that are being judged.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "tools/release/results.h"

namespace ampguard::gate {

// The folders whose *_test.cc a release needs.
inline constexpr std::array kTestedFolders = {"kernels", "simulator", "lib", "harness"};

struct Tree {
  std::filesystem::path root;                                   // ampguard's
  std::optional<std::filesystem::path> project = std::nullopt;  // one that keeps cases of its own

  bool project_uses_bazel() const;
};

// Results with the digests, and an empty entry for each case and each program of tests.
Results describe_tree(const Tree& tree);

std::string commit_of(const std::filesystem::path& folder);

}  // namespace ampguard::gate
