// This file compiles the kernels' CUDA back end, unchanged, against the stand-ins in include/.
#include <cuda_runtime.h>

// The macro makes kernels/gpu/device.h choose its CUDA side.
#define AMPGUARD_CUDA_LANGUAGE

#include "kernels/cuda/cuda_backend.cu"  // NOLINT(bugprone-suspicious-include)
