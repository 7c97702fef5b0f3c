#include "ampguard/base/internal/capture.h"

#include <c10/core/StreamGuard.h>

#include "ampguard/base/internal/device.h"

namespace ampguard::internal {

uint64_t capture_on(at::Device device) {
  if (!device.is_cuda() || kernels::cuda_backend() == nullptr) return 0;
  return backend_for(device).capture_on(context_for(current_stream(device)));
}

void refuse_capture(at::Device device, const char* what, const char* advice) {
  TORCH_CHECK(capture_on(device) == 0, "ampguard: ", what, " cannot be captured in a CUDA graph. ", advice);
}

void beside_capture(at::Device device, const std::function<void()>& work) {
  backend_for(device).beside_capture([&] {
    // LibTorch's pool takes turns, and the capture may be on some of its streams.
    const c10::Stream first = high_priority_stream(device);
    c10::Stream side = first;
    while (backend_for(device).capture_on(context_for(side)) != 0) {
      side = high_priority_stream(device);
      TORCH_CHECK(side != first, "ampguard: a capture has to leave one of LibTorch's high-priority streams free");
    }
    const c10::StreamGuard on_side(side);
    work();
    side.synchronize();
  });
}

}  // namespace ampguard::internal
