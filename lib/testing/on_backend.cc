#include "ampguard/testing/on_backend.h"

#include <ATen/Context.h>
#include <torch/cuda.h>

#include "ampguard/core/internal/device_access.h"

#ifdef AMPGUARD_WITH_CUDA
#include <c10/cuda/CUDAFunctions.h>
#endif

namespace ampguard::testing {

std::string obstacle_to(BackendName name) {
  if (name == BackendName::kSimulated) return simulator::obstacle();
  if (name != BackendName::kCuda) return "";
  // Where the simulator is linked, it is what would answer for CUDA.
  return simulator::obstacle().empty() ? kernels::kBuiltWithoutCuda : kernels::cuda_obstacle();
}

BackendScope::BackendScope(BackendName name) {
  if (name == BackendName::kSimulated) simulated_devices_.emplace();
  // An operator that cannot repeat only warns, because the models of the reports use ctc_loss.
  if (device_of(name).is_cuda()) repeatable_.emplace(RepeatableOptions{.warn_only = true});
  at::globalContext().setAllowTF32CuBLAS(false);
  at::globalContext().setAllowTF32CuDNN(false);
  at::globalContext().setAllowFP16ReductionCuBLAS(false);
  at::globalContext().setAllowBF16ReductionCuBLAS(false);
  at::manual_seed(41);
  if (name == BackendName::kEmulated) internal::replace_cpu_backend(&backend_named(name));
}

BackendScope::~BackendScope() {
  internal::replace_cpu_backend(nullptr);
  forbid_cuda_waits(false);
  fail_on_findings();
}

void fail_on_findings() {
  for (const std::string& finding : simulator::take_findings()) ADD_FAILURE() << finding;
}

void forbid_cuda_waits(bool forbid) {
  simulator::forbid_waits(forbid);
#ifdef AMPGUARD_WITH_CUDA
  c10::cuda::warning_state().set_sync_debug_mode(forbid ? c10::cuda::SyncDebugMode::L_ERROR
                                                        : c10::cuda::SyncDebugMode::L_DISABLED);
#endif
}

c10::Device device_of(BackendName name) {
  return name == BackendName::kCuda || name == BackendName::kSimulated ? c10::Device(c10::kCUDA, 0)
                                                                       : c10::Device(c10::kCPU);
}

std::vector<c10::Device> devices_in_turn(c10::Device kind, int64_t count) {
  std::vector<c10::Device> devices(count, kind);
  for (int64_t index = 0; kind.is_cuda() && index < count; ++index) {
    devices[index].set_index(static_cast<c10::DeviceIndex>(index % torch::cuda::device_count()));
  }
  return devices;
}

}  // namespace ampguard::testing
