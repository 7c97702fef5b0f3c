#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <string_view>

#include "harness/case.h"
#include "harness/listing.h"
#include "harness/registration.h"
#include "harness/witness.h"

namespace {

// The first selected test goes to the first shard, so a later shard may be empty although the filter matched.
int allow_later_shards_to_be_empty(int argc, char** argv) {
  const char* shard = std::getenv("GTEST_SHARD_INDEX");
  if (shard == nullptr || std::string_view(shard) == "0") return argc;
  char** end = std::remove(argv, argv + argc, std::string_view("--gtest_fail_if_no_test_selected"));
  *end = nullptr;
  return static_cast<int>(end - argv);
}

}  // namespace

int main(int argc, char** argv) try {
  namespace harness = ampguard::harness;
  argc = allow_later_shards_to_be_empty(argc, argv);
  testing::InitGoogleTest(&argc, argv);
  // GoogleTest writes its file last, so after a crash an earlier run's pass would still be lying there.
  if (const std::string output = GTEST_FLAG_GET(output); output.starts_with("xml:")) unlink(output.c_str() + 4);
  harness::Case failure;
  harness::describe_case(failure);
  harness::attach_witness(failure, harness::case_file());
  harness::attach_curves(failure, harness::case_file());
  if (const std::string flaw = harness::flaw_in(failure); !flaw.empty()) {
    std::cerr << harness::case_file() << ": " << flaw << '\n';
    return 1;
  }
  if (argc == 2 && std::string_view(argv[1]) == "--row") {
    std::cout << harness::row_in_list(harness::name_of_case(harness::case_file()), failure) << '\n';
    return 0;
  }
  if (argc == 2 && std::string_view(argv[1]) == "--record") {
    // Under `bazel run`, the current folder is not the source tree.
    const char* workspace = std::getenv("BUILD_WORKSPACE_DIRECTORY");
    harness::record_curves(failure, std::filesystem::path(workspace != nullptr ? workspace : "") / harness::case_file(),
                           std::cout);
    return 0;
  }
  harness::register_case(harness::case_file(), failure);
  return RUN_ALL_TESTS();
} catch (const std::exception& error) {
  std::cerr << ampguard::harness::case_file() << ": " << error.what() << '\n';
  return 1;
}
