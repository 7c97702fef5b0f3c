#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/cpu/chunk_loops.h"

namespace ampguard::kernels::cpu {

// cpu_backend() has the widest loops. Tests make the others.
std::unique_ptr<Backend> make_backend(const ChunkLoops& loops);

}  // namespace ampguard::kernels::cpu
