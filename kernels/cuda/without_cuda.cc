// Takes the place of cuda_backend.cu in a build without CUDA.
#include "kernels/backend.h"

namespace ampguard::kernels {

Backend* cuda_backend() { return nullptr; }

std::string cuda_obstacle() { return "built without CUDA (Bazel: --config=cuda; CMake: -DAMPGUARD_CUDA=ON)"; }

CudaEnvironment cuda_environment() { return {}; }

}  // namespace ampguard::kernels
