// Runs a test once on each back end, under names that end in /cpu, /emulated and /cuda.
//
//   class Sums : public OnEachBackend {};
//   AMPGUARD_RUN_ON_EACH_BACKEND(Sums);
//   TEST_P(Sums, AreExact) { backend().measure(...); }
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <ostream>
#include <string>

#include "kernels/backend.h"

namespace ampguard::testing {

enum class BackendName : uint8_t { kCpu, kEmulated, kCuda };

inline constexpr std::array kAllBackends = {BackendName::kCpu, BackendName::kEmulated, BackendName::kCuda};

std::string to_string(BackendName name);
inline std::ostream& operator<<(std::ostream& out, BackendName name) { return out << to_string(name); }

// Empty if it can run here.
std::string obstacle_to(BackendName name);

kernels::Backend& backend_named(BackendName name);

// Skips the current test, or fails it if AMPGUARD_REQUIRE_CUDA says that this machine is meant to have a GPU.
void report_not_run(const std::string& obstacle);

class OnEachBackend : public ::testing::TestWithParam<BackendName> {
 protected:
  void SetUp() override;
  static kernels::Backend& backend() { return backend_named(GetParam()); }
};

}  // namespace ampguard::testing

#define AMPGUARD_RUN_ON_EACH_BACKEND(Suite)                                               \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(ampguard::testing::kAllBackends), \
                           ::testing::PrintToStringParamName())
