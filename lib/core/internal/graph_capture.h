// Support for working while a CUDA graph is captured. docs/library/cuda_graphs.md says what can be captured.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace ampguard::internal {

// capture_on() returns the id of the graph that is being captured on the device's current stream, or 0.
uint64_t capture_on(at::Device device);

// During a capture, this throws an error that reads "<what> cannot be captured in a CUDA graph. <advice>".
void refuse_capture(at::Device device, const char* what, const char* advice);

// During a capture, this runs `work` once on another stream, and waits for it. What `work` allocates is not in the
// graph's pool, where each replay could overwrite it.
void beside_capture(at::Device device, const std::function<void()>& work);

// CapturedGraphs is a set of CUDA graphs. A graph leaves the set when the program destroys it.
class CapturedGraphs {
 public:
  // Both calls refer to the graph that is being captured on the device's current stream.
  void add_captured(at::Device device);
  void remove_captured(at::Device device);
  bool any_alive() const;
  // CUDA reports a graph's end a little late, so a caller that would throw asks this form, which waits for the device.
  bool any_alive_after_sync() const;

 private:
  std::vector<std::weak_ptr<void>> tokens_;
  at::DeviceIndex device_ = 0;
};

}  // namespace ampguard::internal
