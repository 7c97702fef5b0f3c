// This test is a program of its own, because the simulator answers for CUDA once any test has used it.
#include <ATen/ops/ones.h>

#include "ampguard/testing/on_backend.h"

namespace ampguard::testing {
namespace {

class FixtureWithTensors : public LibraryTest {
 public:
  static constexpr std::array kBackends = {BackendName::kCuda, BackendName::kSimulated, BackendName::kCpu,
                                           BackendName::kEmulated};

 protected:
  at::Tensor member = at::ones({1}, device());
};
AMPGUARD_RUN_ON_EACH_BACKEND(FixtureWithTensors);

TEST_P(FixtureWithTensors, IsOnItsBackendOrDoesNotRun) { EXPECT_EQ(member.device(), device_of(GetParam())); }

}  // namespace
}  // namespace ampguard::testing
