#include "ampguard/testing/environment.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/version.h>

#include "simulator/simulator.h"

namespace ampguard::testing {

Environment environment() {
  const at::CUDAHooksInterface& hooks = at::detail::getCUDAHooks();
  const int64_t cudnn = hooks.hasCuDNN() ? hooks.versionRuntimeCuDNN() : 0;
  return {.libtorch = TORCH_VERSION,
          .cudnn = cudnn > 0 ? c10::str(cudnn / 10000, ".", cudnn / 100 % 100, ".", cudnn % 100) : "",
          // Simulated devices must never be named as GPUs.
          .cuda = simulator::obstacle().empty() ? kernels::CudaEnvironment() : kernels::cuda_environment()};
}

}  // namespace ampguard::testing
