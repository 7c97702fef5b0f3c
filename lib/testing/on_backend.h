// This header points the library at one back end for the length of a test.
#pragma once

#include <c10/core/Device.h>

#include <optional>
#include <string>
#include <vector>

#include "ampguard/core/repeatable.h"
#include "kernels/testing/backends.h"
#include "simulator/simulator.h"

namespace ampguard::testing {

// The result says why the back end cannot run here, and is empty if it can.
std::string obstacle_to(BackendName name);

// The scope also seeds the generators, and asks CUDA for full fp32 and repeatable results. Its destructor calls
// fail_on_findings().
class BackendScope {
 public:
  explicit BackendScope(BackendName name);
  ~BackendScope();
  BackendScope(const BackendScope&) = delete;
  BackendScope& operator=(const BackendScope&) = delete;

 private:
  std::optional<simulator::Scope> simulated_devices_;
  std::optional<Repeatable> repeatable_;
};

// The current test fails with each of the simulator's findings that nobody has taken.
void fail_on_findings();

// While waits are forbidden, LibTorch throws wherever it would wait for a CUDA device.
void forbid_cuda_waits(bool forbid);

c10::Device device_of(BackendName name);
// The result has the CUDA devices in turn, or the CPU each time.
std::vector<c10::Device> devices_in_turn(c10::Device kind, int64_t count);

class LibraryTest : public OnEachBackend {
 public:
  static constexpr std::array kBackends = kAllBackends;

 protected:
  std::string obstacle() const override { return obstacle_to(GetParam()); }
  // A fixture's members are made before SetUp() can stop a test whose back end is missing. Those go on the CPU.
  static c10::Device device() { return obstacle_to(GetParam()).empty() ? device_of(GetParam()) : c10::kCPU; }

 private:
  BackendScope scope_{GetParam()};
};

// This fixture is for tests that mean something only with CUDA tensors.
class CudaTest : public LibraryTest {
 public:
  static constexpr std::array kBackends = {BackendName::kSimulated, BackendName::kCuda};
};

// This fixture is for what only the simulator can show or bring about.
class SimulatedTest : public LibraryTest {
 public:
  static constexpr std::array kBackends = {BackendName::kSimulated};
};

}  // namespace ampguard::testing
