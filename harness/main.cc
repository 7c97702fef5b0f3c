#include <gtest/gtest.h>
#include <unistd.h>

#include <exception>
#include <iostream>

#include "harness/case.h"
#include "harness/registration.h"

int main(int argc, char** argv) try {
  namespace harness = ampguard::harness;
  testing::InitGoogleTest(&argc, argv);
  // GoogleTest writes its file last, so after a crash an earlier run's pass would still be lying there.
  if (const std::string output = GTEST_FLAG_GET(output); output.starts_with("xml:")) unlink(output.c_str() + 4);
  harness::Case failure;
  harness::describe_case(failure);
  if (const std::string flaw = harness::flaw_in(failure); !flaw.empty()) {
    std::cerr << harness::case_file() << ": " << flaw << '\n';
    return 1;
  }
  harness::register_case(harness::case_file(), failure);
  return RUN_ALL_TESTS();
} catch (const std::exception& error) {
  std::cerr << ampguard::harness::case_file() << ": " << error.what() << '\n';
  return 1;
}
