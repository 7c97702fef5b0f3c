// The autocast rules that LibTorch lacks: CUDA's rules for the CPU, and RNNs under bf16 for CUDA.
#pragma once

#include <c10/core/DeviceType.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <optional>

namespace ampguard::internal {

// Turns them on for one type of device, for as long as `guard` lives.
void enter_autocast_rules(c10::DeviceType device, std::optional<c10::DebugInfoGuard>& guard);

}  // namespace ampguard::internal
