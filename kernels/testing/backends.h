// This header runs a test once on each back end, under names that end in /cpu, /emulated and /cuda. The library's tests
// also run on /simulated, which needs LibTorch.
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

enum class BackendName : uint8_t { kCpu, kEmulated, kCuda, kSimulated };

inline constexpr std::array kAllBackends = {BackendName::kCpu, BackendName::kEmulated, BackendName::kSimulated,
                                            BackendName::kCuda};

std::string to_string(BackendName name);
inline std::ostream& operator<<(std::ostream& out, BackendName name) { return out << to_string(name); }

kernels::Backend& backend_named(BackendName name);

// The current test is skipped. A `cuda` test fails instead if AMPGUARD_REQUIRE_CUDA says that this machine has a GPU.
void report_not_run(BackendName name, const std::string& obstacle);

class OnEachBackend : public ::testing::TestWithParam<BackendName> {
 public:
  static constexpr std::array kBackends = {BackendName::kCpu, BackendName::kEmulated, BackendName::kCuda};

 protected:
  void SetUp() override;
  // The result says why the back end cannot run here, and is empty if it can.
  virtual std::string obstacle() const;
  static kernels::Backend& backend() { return backend_named(GetParam()); }
};

}  // namespace ampguard::testing

#define AMPGUARD_RUN_ON_EACH_BACKEND(Suite) \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(Suite::kBackends), ::testing::PrintToStringParamName())
