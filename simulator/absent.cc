// This file takes the simulator's place in a build with CUDA.
#include "simulator/simulator.h"

namespace ampguard::simulator {

std::string obstacle() {
  return "this build has the real CUDA LibTorch, whose devices the simulated ones cannot replace; build without CUDA";
}

Scope::Scope() = default;
Scope::~Scope() = default;

std::vector<std::string> take_findings() { return {}; }
int64_t waits() { return 0; }
int64_t launches() { return 0; }
std::function<void()> capture(const std::function<void()>& /*work*/) { return nullptr; }
void forbid_waits(bool /*forbid*/) {}
void break_nccl() {}

}  // namespace ampguard::simulator
