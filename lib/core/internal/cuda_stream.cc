// This function has a file of its own because nothing else outside the engines needs CUDA's headers.
#include "ampguard/core/internal/device_access.h"

#ifdef AMPGUARD_WITH_CUDA
#include <c10/cuda/CUDAStream.h>
#endif

namespace ampguard::internal {

#ifdef AMPGUARD_WITH_CUDA
void* cuda_handle_of(c10::Stream stream) { return c10::cuda::CUDAStream(stream).stream(); }
#else
// The definition is weak so that the simulator's can replace it, as in kernels/cuda/without_cuda.cc.
[[gnu::weak]] void* cuda_handle_of(c10::Stream /*stream*/) {
  TORCH_CHECK(false, "ampguard: ", kernels::kBuiltWithoutCuda);
}
#endif

}  // namespace ampguard::internal
