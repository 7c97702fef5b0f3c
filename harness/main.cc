#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <map>
#include <string_view>

#include "harness/case.h"
#include "harness/console.h"
#include "harness/listing.h"
#include "harness/registration.h"
#include "harness/witness.h"
#include "kernels/testing/records.h"

namespace {

// The map orders the files by name, so that the order of the checks does not depend on the linker.
auto& files_with_more_checks() {
  static std::map<std::string, void (*)(ampguard::harness::Case&)> files;
  return files;
}

// The first selected test goes to the first shard, so a later shard may be empty although the filter has matched.
int allow_later_shards_to_be_empty(int argc, char** argv) {
  const char* shard = std::getenv("GTEST_SHARD_INDEX");
  if (shard == nullptr || std::string_view(shard) == "0") return argc;
  char** end = std::remove(argv, argv + argc, std::string_view("--gtest_fail_if_no_test_selected"));
  *end = nullptr;
  return static_cast<int>(end - argv);
}

}  // namespace

bool ampguard::harness::register_more_checks(const char* file, void (*add_checks)(Case&)) noexcept {
  files_with_more_checks()[file] = add_checks;
  return true;
}

int main(int argc, char** argv) try {
  namespace harness = ampguard::harness;
  argc = allow_later_shards_to_be_empty(argc, argv);
  ampguard::testing::init_googletest(argc, argv);
  harness::Case failure;
  harness::describe_case(failure);
  for (const auto& [file, add_checks] : files_with_more_checks()) add_checks(failure);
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
  harness::print_briefly(harness::name_of_case(harness::case_file()));
  return RUN_ALL_TESTS();
} catch (const std::exception& error) {
  std::cerr << ampguard::harness::case_file() << ": " << error.what() << '\n';
  return 1;
}
