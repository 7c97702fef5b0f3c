// What the library has to know of CUDA graphs. docs/cuda_graphs.md says what can be captured.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>

namespace ampguard::internal {

// A number for the graph that is being captured on the device's current stream, or 0.
uint64_t capture_on(at::Device device);

// During a capture, throws an error that reads "<what> cannot be captured in a CUDA graph. <advice>".
void refuse_capture(at::Device device, const char* what, const char* advice);

// During a capture, does `work` now and once, on another stream, and waits for that. What it allocates is not in the
// graph's pool, where each replay may overwrite it.
void beside_capture(at::Device device, const std::function<void()>& work);

}  // namespace ampguard::internal
