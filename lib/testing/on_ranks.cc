#include "ampguard/testing/on_ranks.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <reproc++/reproc.hpp>
#include <thread>

#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::testing {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCallVariable = "AMPGUARD_RANKS_CALL";
constexpr const char* kLogsVariable = "AMPGUARD_RANKS_LOGS";
constexpr const char* kFolderVariable = "AMPGUARD_RANKS_FOLDER";
constexpr const char* kTestPidVariable = "AMPGUARD_RANKS_TEST_PID";

constexpr std::chrono::seconds kTimeToExit(10);

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string current_test() {
  const ::testing::TestInfo* test = ::testing::UnitTest::GetInstance()->current_test_info();
  TORCH_CHECK(test != nullptr, "ranks can be launched only from inside a test");
  return c10::str(test->test_suite_name(), ".", test->name());
}

int failures_so_far() {
  const ::testing::TestResult& result = *::testing::UnitTest::GetInstance()->current_test_info()->result();
  int failures = 0;
  for (int part = 0; part < result.total_part_count(); ++part) failures += result.GetTestPartResult(part).failed();
  return failures;
}

// Calls are counted from 1 in each test. The count is a property, because GoogleTest clears those between repeats.
int number_of_this_call() {
  const ::testing::TestResult& result = *::testing::UnitTest::GetInstance()->current_test_info()->result();
  int number = 1;
  for (int index = 0; index < result.test_property_count(); ++index) {
    const ::testing::TestProperty& property = result.GetTestProperty(index);
    if (std::string_view(property.key()) == "launches_of_ranks") number += std::stoi(property.value());
  }
  ::testing::Test::RecordProperty("launches_of_ranks", number);
  return number;
}

fs::path folder_for_logs() {
  if (std::string bazel = variable("TEST_UNDECLARED_OUTPUTS_DIR"); !bazel.empty()) return bazel;
  const std::string output = GTEST_FLAG_GET(output);
  return fs::absolute(output.starts_with("xml:") ? fs::path(output.substr(4)).parent_path()
                                                 : fs::path(::testing::TempDir()) / "ampguard-rank-logs");
}

void send_output_to(const char* file) {
  const int log = open(file, O_WRONLY | O_CREAT | O_TRUNC, 0644);
  dup2(log, STDOUT_FILENO);
  dup2(log, STDERR_FILENO);
  close(log);
}

// A test that is killed cannot stop its job, so each rank ends when its launcher or the test's own process has gone.
// mpiexec then follows its ranks.
void exit_when_orphaned() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::thread([test = std::stoi(variable(kTestPidVariable))] {
    while (kill(test, 0) == 0) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    std::_Exit(EXIT_FAILURE);
  }).detach();
}

[[noreturn]] void be_a_rank(const std::function<void()>& body) {
  exit_when_orphaned();
  const std::string rank = std::getenv("PMI_RANK") != nullptr ? variable("PMI_RANK") : variable("PMIX_RANK");
  const fs::path logs = variable(kLogsVariable);
  std::ofstream(logs / ("pids" + rank)) << getpid() << ' ' << getppid();
  std::fflush(nullptr);
  send_output_to((logs / ("rank" + rank + ".log")).c_str());
  const int earlier_failures = failures_so_far();
  try {
    body();
  } catch (const std::exception& error) {
    ADD_FAILURE() << "uncaught: " << error.what();
  }
  fail_on_findings();
  std::exit(failures_so_far() > earlier_failures ? EXIT_FAILURE : EXIT_SUCCESS);
}

reproc::process start_mpiexec(int count, int call, const fs::path& logs) {
  const std::vector<std::string> command = {AMPGUARD_MPIEXEC,
                                            "-launcher",
                                            "fork",
                                            "-hosts",
                                            "127.0.0.1",
                                            "-iface",
                                            "lo",
                                            "-n",
                                            std::to_string(count),
                                            fs::read_symlink("/proc/self/exe"),
                                            "--gtest_filter=" + current_test()};
  Variables variables = {{kCallVariable, std::to_string(call)},
                         {kLogsVariable, logs},
                         {kFolderVariable, folder_of_this_test_program()},
                         {kTestPidVariable, std::to_string(getpid())},
                         {"OMP_NUM_THREADS", "1"},
                         {"UCX_MEM_EVENTS", "no"},
                         {"UCX_TLS", "self,sm"},
                         {"FI_PROVIDER", "shm"}};
  variables.merge(variables_for_a_subprocess());
  const fs::path log = logs / "mpiexec.log";
  reproc::options options;
  options.env = {.behavior = reproc::env::empty, .extra = variables};
  options.redirect.in.type = reproc::redirect::discard;
  options.redirect.out.path = log.c_str();
  options.redirect.err.type = reproc::redirect::stdout_;
  options.stop.first = {.action = reproc::stop::kill, .timeout = kTimeToExit};
  reproc::process mpiexec;
  const std::error_code error = mpiexec.start(command, options);
  TORCH_CHECK(!error, "cannot start " AMPGUARD_MPIEXEC ": ", error.message());
  return mpiexec;
}

// A process that mpiexec has left behind gets some time to exit, and is then killed. The result says whether it was.
// A process that is not our child, or no longer exists, is left alone.
bool kill_if_left_behind(pid_t pid) {
  bool killed = false;
  for (const auto start = std::chrono::steady_clock::now(); waitpid(pid, nullptr, WNOHANG) == 0;) {
    if (std::chrono::steady_clock::now() - start > kTimeToExit) killed = kill(pid, SIGKILL) == 0 || killed;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return killed;
}

}  // namespace

std::string Job::all_logs() const {
  std::string text = "-- mpiexec\n" + launcher_log;
  for (size_t rank = 0; rank < logs.size(); ++rank) text += c10::str("-- rank ", rank, "\n", logs[rank]);
  return text;
}

bool is_a_rank() { return !variable(kCallVariable).empty(); }

Variables variables_for_a_subprocess() {
  Variables variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const size_t equals = text.find('=');
    variables.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  for (const char* name : {"XML_OUTPUT_FILE", "GTEST_OUTPUT", "TEST_PREMATURE_EXIT_FILE", "TEST_TOTAL_SHARDS",
                           "GTEST_TOTAL_SHARDS", "TEST_SHARD_INDEX", "GTEST_SHARD_INDEX", "GTEST_REPEAT"}) {
    variables.erase(name);
  }
  return variables;
}

fs::path folder_of_this_test_program() {
  return is_a_rank() ? variable(kFolderVariable) : c10::str(::testing::TempDir(), "ampguard-", getpid());
}

Job launch_ranks(int count, const std::function<void()>& body) {
  const int call = number_of_this_call();
  Job job;
  job.logs.resize(count);
  if (is_a_rank()) {
    if (variable(kCallVariable) == std::to_string(call)) be_a_rank(body);
    return job;
  }
  std::string name = c10::str(current_test(), ".", call);
  std::ranges::replace(name, '/', '.');
  const fs::path logs = folder_for_logs() / name;
  fs::remove_all(logs);
  fs::create_directories(logs);

  // Whatever mpiexec leaves behind becomes our child, so it can be seen and ended.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  reproc::process mpiexec = start_mpiexec(count, call, logs);
  // A property test whose size has been raised may take any time.
  const bool is_enlarged = std::getenv("AMPGUARD_FAULT_RUNS") != nullptr;
  const auto deadline = std::chrono::duration_cast<reproc::milliseconds>(4 * kRankTimeout);
  const auto [status, timed_out] = mpiexec.wait(is_enlarged ? reproc::infinite : deadline);
  job.had_to_be_killed = static_cast<bool>(timed_out);
  if (timed_out)
    mpiexec.stop({.first = {.action = reproc::stop::kill, .timeout = kTimeToExit}, .second = {}, .third = {}});
  for (int rank = 0; rank < count; ++rank) {
    const fs::path pids = logs / c10::str("pids", rank);
    pid_t pid = 0;
    pid_t parent = 0;
    if (std::ifstream(pids) >> pid >> parent) {
      for (const pid_t each : {parent, pid}) job.had_to_be_killed |= kill_if_left_behind(each);
    }
    fs::remove(pids);
    job.logs[rank] = contents_of(logs / c10::str("rank", rank, ".log"));
  }
  job.launcher_log = contents_of(logs / "mpiexec.log");
  // A rank that never reached the body has no log, and its exit status means nothing.
  const bool all_ran = std::distance(fs::directory_iterator(logs), {}) == count + 1;
  job.succeeded = status == 0 && all_ran && !job.had_to_be_killed;
  return job;
}

void on_ranks(int count, at::Device device, const std::function<void(const std::shared_ptr<Ranks>&)>& body) {
  const Job job = launch_ranks(count, [&] { body(join_ranks({.device = device.type(), .timeout = kRankTimeout})); });
  EXPECT_TRUE(job.succeeded || is_a_rank()) << "on " << count << " ranks:\n" << job.all_logs();
}

}  // namespace ampguard::testing
