#include "ampguard/testing/on_backend.h"

#include <ATen/Context.h>

#include <cstdlib>

#include "ampguard/internal/device.h"

#ifdef AMPGUARD_WITH_CUDA
#include <c10/cuda/CUDAFunctions.h>
#endif

namespace ampguard::testing {

BackendScope::BackendScope(BackendName name) {
  // cuBLAS reads this when it first starts, and cuDNN's RNNs do not repeat without it.
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);
  at::globalContext().setAllowTF32CuBLAS(false);
  at::globalContext().setAllowTF32CuDNN(false);
  at::globalContext().setDeterministicCuDNN(true);
  at::globalContext().setAllowFP16ReductionCuBLAS(false);
  at::globalContext().setAllowBF16ReductionCuBLAS(false);
  at::manual_seed(41);
  if (name == BackendName::kEmulated) internal::replace_cpu_backend(&backend_named(name));
}

BackendScope::~BackendScope() {
  internal::replace_cpu_backend(nullptr);
  forbid_cuda_waits(false);
}

void forbid_cuda_waits([[maybe_unused]] bool forbid) {
#ifdef AMPGUARD_WITH_CUDA
  c10::cuda::warning_state().set_sync_debug_mode(forbid ? c10::cuda::SyncDebugMode::L_ERROR
                                                        : c10::cuda::SyncDebugMode::L_DISABLED);
#endif
}

c10::Device device_of(BackendName name) {
  return name == BackendName::kCuda ? c10::Device(c10::kCUDA, 0) : c10::Device(c10::kCPU);
}

}  // namespace ampguard::testing
