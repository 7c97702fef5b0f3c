// This header offers collectives on NCCL, for ranks that each have a GPU of their own. They need a build with CUDA.
#pragma once

#include <memory>

#include "ampguard/distributed/collectives.h"

namespace ampguard::internal {

// The identity is the machine and the bus, by which NCCL tells GPUs apart. So MIG slices of one card count as one GPU.
std::string identity_of_gpu(at::Device device);

// The engine spans the ranks of `host`, through which they find each other. All of them have to call this function.
std::unique_ptr<Collectives> make_nccl_engine(Collectives& host, at::Device device, Seconds timeout);

}  // namespace ampguard::internal
