#include "kernels/testing/backends.h"

#include <cstdlib>
#include <iostream>
#include <string_view>

#include "kernels/emulator/emulator.h"

namespace ampguard::testing {
namespace {

// Prints a line for each test of a back end, which tools/build/backend_summary adds up.
class MetricAccumulator final : public ::testing::EmptyTestEventListener {
 public:
  void OnTestEnd(const ::testing::TestInfo& test) override {
    const char* outcome = test.result()->Failed() ? "failed" : "passed";
    for (const BackendName name : kAllBackends) {
      if (!std::string_view(test.name()).ends_with("/" + to_string(name))) continue;
      if (test.result()->Skipped() && obstacle.empty()) continue;  // it does not apply to this back end
      lines_ += "tally\t" + to_string(name) + "\t" + (obstacle.empty() ? outcome : "not run\t" + obstacle) + "\n";
    }
    obstacle.clear();
  }
  void OnTestProgramEnd(const ::testing::UnitTest& /*all*/) override {
    if (std::getenv("BAZEL_TEST") != nullptr) std::cout << lines_;
  }

  std::string obstacle;  // of the current test

 private:
  std::string lines_;
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): as GoogleTest registers its tests
MetricAccumulator* const kTally = [] {
  auto* tally = new MetricAccumulator;
  ::testing::UnitTest::GetInstance()->listeners().Append(tally);
  return tally;
}();

}  // namespace

std::string to_string(BackendName name) {
  constexpr std::array kNames = {"cpu", "emulated", "cuda", "simulated"};
  return kNames.at(static_cast<size_t>(name));
}

kernels::Backend& backend_named(BackendName name) {
  if (name == BackendName::kCpu) return kernels::cpu_backend();
  return name == BackendName::kEmulated ? kernels::emulator::backend() : *kernels::cuda_backend();
}

void report_not_run(BackendName name, const std::string& obstacle) {
  kTally->obstacle = obstacle;
  const char* required = std::getenv("AMPGUARD_REQUIRE_CUDA");
  if (name == BackendName::kCuda && required != nullptr && std::string_view(required) != "0") {
    GTEST_FAIL() << "not run, and AMPGUARD_REQUIRE_CUDA is set: " << obstacle;
  }
  GTEST_SKIP() << "not run: " << obstacle;
}

std::string OnEachBackend::obstacle() const { return GetParam() == BackendName::kCuda ? kernels::cuda_obstacle() : ""; }

void OnEachBackend::SetUp() {
  if (const std::string why = obstacle(); !why.empty()) report_not_run(GetParam(), why);
}

}  // namespace ampguard::testing
