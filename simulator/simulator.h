// The simulator gives two CUDA devices to a LibTorch that has none. It is for tests only, and never a GPU run:
// docs/development/simulator.md says what it shows and what it cannot.
//
//   const simulator::Scope devices;
//   torch::ones({2}, torch::Device("cuda:1")).sum().item<float>();
//   EXPECT_THAT(simulator::take_findings(), IsEmpty());
//
// What CUDA refuses is thrown here too. What a GPU would silently get wrong, such as a race, becomes a finding.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace ampguard::simulator {

// Says why this build has no simulated devices, or returns "" if it has them.
std::string obstacle();

// LibTorch sees the devices only while a Scope exists, so that other tests meet a machine with no GPU.
class Scope {
 public:
  Scope();
  ~Scope();  // NOLINT(performance-trivially-destructible): only in a build that has no simulator
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
};

// Returns the findings since the last call. Each is also printed when it is made, in case the process dies first.
std::vector<std::string> take_findings();

// Counts the host's waits for a device, on any thread. Waits with no work queued between them count as one.
int64_t waits();
// Counts the kernels, copies, collectives and graphs that the host has queued. Each ATen operator counts as one.
int64_t launches();
// While waits are forbidden, each wait of the host's throws.
void forbid_waits(bool forbid);

// Records what `work` queues on the current stream of the current device, as a CUDA graph in the global mode does, and
// throws what CUDA would refuse. Each call of the result does that work again, on the stream that is then current.
std::function<void()> capture(const std::function<void()>& work);

// Imitates a failed network: no collective ends any more, and only ncclCommGetAsyncError says why.
void break_nccl();

}  // namespace ampguard::simulator
