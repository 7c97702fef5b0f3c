#include <gtest/gtest.h>

#include <cstdlib>
#include <exception>
#include <iostream>
#include <string_view>

#include "harness/case.h"
#include "harness/console.h"
#include "harness/listing.h"
#include "harness/quick_exit.h"
#include "harness/registration.h"
#include "harness/witness.h"

int main(int argc, char** argv) try {
  namespace harness = ampguard::harness;
  harness::start_googletest(argc, argv);
  if (harness::case_files().empty()) {
    std::cerr << argv[0] << ": its file has neither AMPGUARD_CASE nor a line that starts with AMPGUARD_LOOP(\n";
    return 1;
  }
  const char* file = harness::case_files().front();
  harness::Case failure = harness::describe_case(file);
  harness::attach_witness(failure, file);
  harness::attach_curves(failure, file);
  harness::attach_recording(failure, file);
  if (const std::string flaw = harness::flaw_in(failure); !flaw.empty()) {
    std::cerr << file << ": " << flaw << '\n';
    return 1;
  }
  if (argc == 2 && std::string_view(argv[1]) == "--row") {
    std::cout << harness::row_in_list(harness::name_of_case(file), failure) << '\n';
    return 0;
  }
  if (argc == 2 && std::string_view(argv[1]) == "--record") {
    // Under `bazel run`, the current folder is not the source tree.
    const char* workspace = std::getenv("BUILD_WORKSPACE_DIRECTORY");
    harness::record_curves(failure, std::filesystem::path(workspace != nullptr ? workspace : "") / file, std::cout);
    return 0;
  }
  harness::register_case(file, failure);
  harness::print_briefly(harness::name_of_case(file));
  return RUN_ALL_TESTS();
} catch (const std::exception& error) {
  std::cerr << c10::Join(", ", ampguard::harness::case_files()) << ": " << error.what() << '\n';
  return 1;
}
