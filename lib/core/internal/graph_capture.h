// What the library has to know of CUDA graphs. docs/library/cuda_graphs.md says what can be captured.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace ampguard::internal {

// A number for the graph that is being captured on the device's current stream, or 0.
uint64_t capture_on(at::Device device);

// During a capture, throws an error that reads "<what> cannot be captured in a CUDA graph. <advice>".
void refuse_capture(at::Device device, const char* what, const char* advice);

// During a capture, does `work` now and once, on another stream, and waits for that. What it allocates is not in the
// graph's pool, where each replay may overwrite it.
void beside_capture(at::Device device, const std::function<void()>& work);

// Some CUDA graphs, each for as long as the program keeps it.
class CapturedGraphs {
 public:
  // Adds the one that is being captured on the device's current stream.
  void add_captured(at::Device device);
  void remove_captured(at::Device device);
  bool any_alive() const;
  // CUDA tells of a graph's end a little late, so this waits for the device before it says yes. Call it before a
  // refusal.
  bool any_alive_after_sync() const;

 private:
  std::vector<std::weak_ptr<void>> tokens_;
  at::DeviceIndex device_ = 0;
};

}  // namespace ampguard::internal
