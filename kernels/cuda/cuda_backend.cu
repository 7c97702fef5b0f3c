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

CudaEnvironment cuda_environment() {
  const auto dotted = [](int version) {
    return version == 0 ? "" : std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
  };
  int driver = 0;
  device::check(cudaDriverGetVersion(&driver), "cudaDriverGetVersion");
  CudaEnvironment environment{.runtime_version = dotted(CUDART_VERSION), .driver_version = dotted(driver), .gpus = {}};
  int devices = 0;
  if (cuda_obstacle().empty()) device::check(cudaGetDeviceCount(&devices), "cudaGetDeviceCount");
  for (int index = 0; index < devices; ++index) {
    cudaDeviceProp properties{};
    device::check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
    environment.gpus.emplace_back(properties.name);
  }
  return environment;
}

}  // namespace ampguard::kernels
