// This file replaces cuda_backend.cu in a build without CUDA. Its symbols are weak, so that a test can link the real
// ones.
#include "kernels/backend.h"

namespace ampguard::kernels {

[[gnu::weak]] Backend* cuda_backend() { return nullptr; }

[[gnu::weak]] std::string cuda_obstacle() { return kBuiltWithoutCuda; }

[[gnu::weak]] CudaEnvironment cuda_environment() { return {}; }

}  // namespace ampguard::kernels
