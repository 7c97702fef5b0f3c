// The autocast rules that LibTorch has for CUDA and lacks for the CPU.
#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

#include <optional>

namespace ampguard::internal {

// Turns them on for as long as `guard` lives.
void enter_cpu_autocast_rules(std::optional<c10::DebugInfoGuard>& guard);

}  // namespace ampguard::internal
