#include <string>

#include "kernels/backend.h"
#include "kernels/gpu/step_kernels.cuh"

namespace ampguard::kernels {

Backend* cuda_backend() {
  static Backend* const backend = new gpu::on_cuda::GpuBackend;
  return backend;
}

std::string cuda_obstacle() {
  int devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  if (status != cudaSuccess) {
    static_cast<void>(cudaGetLastError());
    return std::string("no usable GPU: ") + cudaGetErrorString(status);
  }
  return devices > 0 ? "" : "no GPU is visible";
}

}  // namespace ampguard::kernels
