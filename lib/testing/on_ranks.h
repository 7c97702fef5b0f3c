// This header runs part of a GoogleTest test in several processes under mpiexec, on loopback and shared memory.
//
//   on_ranks(3, device(), [](const std::shared_ptr<Ranks>& ranks) { EXPECT_EQ(ranks->size(), 3); });
//
// As with a death test, each rank starts the program again, runs the current test up to this call, and exits when the
// body returns. So what comes before the call must not change files. In a rank, earlier calls do nothing.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ampguard/distributed/ranks.h"

namespace ampguard::testing {

// This timeout is long enough for a busy machine. Tests of a hang set a short one once all ranks are there.
inline constexpr Seconds kRankTimeout = std::chrono::seconds(60);

struct Job {
  bool succeeded = false;
  bool had_to_be_killed = false;  // The job passed its deadline, or mpiexec left a process behind.
  std::vector<std::string> logs;  // Each rank has one log.
  std::string launcher_log;

  std::string all_logs() const;
};

// The job fails if `body` throws or fails an expectation on any rank. Its logs are also kept as files: under
// $TEST_UNDECLARED_OUTPUTS_DIR in Bazel, and otherwise beside GoogleTest's XML file.
Job launch_ranks(int count, const std::function<void()>& body);

// This function joins the ranks for `body`, and fails the test with their logs unless the job succeeds.
void on_ranks(int count, at::Device device, const std::function<void(const std::shared_ptr<Ranks>&)>& body);

bool is_a_rank();
// The folder is the same in a test's own process and in its ranks.
std::filesystem::path folder_of_this_test_program();

using Variables = std::map<std::string, std::string>;

// The result is this process's environment, without the variables that would make a second copy of the test program
// take itself for the test and write its results.
Variables variables_for_a_subprocess();

}  // namespace ampguard::testing
