#pragma once

#include <c10/core/Device.h>

#include <nlohmann/json.hpp>

#include "tools/bench/workloads.h"

namespace ampguard::bench {

// Times the contenders and the memory's bandwidth in turn, `rounds` times. Throws if their weights end up apart.
nlohmann::ordered_json measure(const Workload& workload, c10::Device device, int rounds);

}  // namespace ampguard::bench
