// Two CUDA devices for a LibTorch that has none. For tests only, and never a GPU run: docs/development/simulator.md
// says what it shows and what it cannot.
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

// Why this build has no simulated devices, or empty if it has them.
std::string obstacle();

// LibTorch sees the devices for as long as one of these lives, so that other tests meet a machine with no GPU.
class Scope {
 public:
  Scope();
  ~Scope();  // NOLINT(performance-trivially-destructible): only in a build that has no simulator
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
};

// Those since the last call. Each is also printed when it is made, because the process may not live to be asked.
std::vector<std::string> take_findings();

// How often the host has waited for a device, on any thread. Waits with no work queued between them count as one.
int64_t waits();
// How many kernels, copies, collectives and graphs it has queued. Each of ATen's operators counts as one.
int64_t launches();
// Makes each such wait throw.
void forbid_waits(bool forbid);

// Records what `work` queues on the current stream of the current device, as a CUDA graph in the global mode does, and
// throws what CUDA would refuse. Each call of the result does that work again, on the stream that is then current.
std::function<void()> capture(const std::function<void()>& work);

// As when a peer's network fails: no collective ends any more, and only ncclCommGetAsyncError says why.
void break_nccl();

}  // namespace ampguard::simulator
