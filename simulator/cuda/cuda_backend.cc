// The kernels' CUDA back end, unchanged, on the stand-ins in include/.
#include <cuda_runtime.h>

// So that kernels/gpu/device.h chooses its CUDA side.
#define AMPGUARD_CUDA_LANGUAGE

#include "kernels/cuda/cuda_backend.cu"  // NOLINT(bugprone-suspicious-include)
