#include "kernels/testing/backends.h"

#include <cstdlib>
#include <string_view>

#include "kernels/emulator/emulator.h"

namespace ampguard::testing {

std::string to_string(BackendName name) {
  if (name == BackendName::kCpu) return "cpu";
  return name == BackendName::kEmulated ? "emulated" : "cuda";
}

std::string obstacle_to(BackendName name) { return name == BackendName::kCuda ? kernels::cuda_obstacle() : ""; }

kernels::Backend& backend_named(BackendName name) {
  if (name == BackendName::kCpu) return kernels::cpu_backend();
  return name == BackendName::kEmulated ? kernels::emulator::backend() : *kernels::cuda_backend();
}

void report_not_run(const std::string& obstacle) {
  const char* required = std::getenv("AMPGUARD_REQUIRE_CUDA");
  if (required != nullptr && std::string_view(required) != "0") {
    GTEST_FAIL() << "not run, and AMPGUARD_REQUIRE_CUDA is set: " << obstacle;
  }
  GTEST_SKIP() << "not run: " << obstacle;
}

void OnEachBackend::SetUp() {
  const std::string obstacle = obstacle_to(GetParam());
  if (!obstacle.empty()) report_not_run(obstacle);
}

}  // namespace ampguard::testing
