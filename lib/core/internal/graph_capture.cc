#include "ampguard/core/internal/graph_capture.h"

#include <c10/core/StreamGuard.h>
#include <torch/cuda.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>

#include "ampguard/core/internal/device_access.h"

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
    // LibTorch's pool hands out its streams in rotation, and the capture may be on some of its streams.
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

void CapturedGraphs::add_captured(at::Device device) {
  static std::mutex mutex;
  static std::map<uint64_t, std::weak_ptr<void>> by_capture;
  const std::scoped_lock lock(mutex);
  std::erase_if(by_capture, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<void>& known = by_capture[capture_on(device)];
  std::shared_ptr<void> token = known.lock();
  if (!token) {
    known = token = std::make_shared<char>();
    backend_for(device).give_to_capture(token, context_for(current_stream(device)));
  }
  std::erase_if(tokens_, [&](const std::weak_ptr<void>& other) { return other.expired() || other.lock() == token; });
  tokens_.push_back(token);
  device_ = device.index();
}

void CapturedGraphs::remove_captured(at::Device device) {
  add_captured(device);
  tokens_.pop_back();
}

bool CapturedGraphs::any_alive() const { return !std::ranges::all_of(tokens_, &std::weak_ptr<void>::expired); }

bool CapturedGraphs::any_alive_after_sync() const {
  if (!any_alive() || capture_on({at::kCUDA, device_}) != 0) return any_alive();
  torch::cuda::synchronize(device_);
  constexpr int kMostMilliseconds = 200;
  for (int waited = 0; waited < kMostMilliseconds && any_alive(); ++waited)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return any_alive();
}

}  // namespace ampguard::internal
