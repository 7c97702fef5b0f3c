// Python's DataParallel cuts every input on axis 0, and joins every output on it. Only the first replica is the
// model itself, so only its buffers last.
#pragma once

#include "harness/loops.h"

namespace ampguard::upstream {

Tensors naive_parallel(torch::nn::Module& model, int64_t count, const harness::ReplicaForward& forward,
                       const Tensors& inputs);

}  // namespace ampguard::upstream
