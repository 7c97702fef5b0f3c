#include "kernels/testing/backends.h"

#include <cstdlib>
#include <string_view>

#include "kernels/emulator/emulator.h"

namespace ampguard::testing {

std::string to_string(BackendName name) {
  constexpr std::array kNames = {"cpu", "emulated", "cuda", "simulated"};
  return kNames.at(static_cast<size_t>(name));
}

kernels::Backend& backend_named(BackendName name) {
  if (name == BackendName::kCpu) return kernels::cpu_backend();
  return name == BackendName::kEmulated ? kernels::emulator::backend() : *kernels::cuda_backend();
}

void report_not_run(BackendName name, const std::string& obstacle) {
  // tools/bazel reads this property from the XML file, for its count of the tests on each back end.
  ::testing::Test::RecordProperty("not_run", obstacle);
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
