#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/cpu/chunk_loops.h"

namespace ampguard::kernels::cpu {

// Makes a CPU back end with the given loops, for tests and benchmarks. cpu_backend() has the widest.
std::unique_ptr<Backend> make_backend(const ChunkLoops& loops);

}  // namespace ampguard::kernels::cpu
