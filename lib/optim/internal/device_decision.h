// A DeviceDecision is one kernels::Decision in device memory, and is written once. It includes the next loss scale, so
// a scaler moves on by pointing at a newer decision, with no launch and no wait. The exception is a graph output, which
// each replay of a CUDA graph writes again.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "ampguard/core/internal/device_access.h"
#include "kernels/step.h"

namespace ampguard::internal {

using SharedNames = std::shared_ptr<const std::vector<std::string>>;

class DeviceDecision {
 public:
  // Makes a decision for the decide kernel to fill on the current stream. `names` are those of the step's tensors.
  DeviceDecision(at::Device device, SharedNames names, int64_t max_overflows_at_floor);
  // Uploads a decision that the host knows, such as a scale to start from or one that a checkpoint held.
  DeviceDecision(at::Device device, const kernels::Decision& known, SharedNames names = nullptr,
                 int64_t max_overflows_at_floor = INT64_MAX);

  // Returns a graph output over the same memory.
  std::shared_ptr<const DeviceDecision> as_graph_output() const { return as_graph_output(*this); }
  // This form takes the names and the limit of overflows from `like`.
  std::shared_ptr<const DeviceDecision> as_graph_output(const DeviceDecision& like) const;
  bool is_graph_output() const { return is_graph_output_; }
  // Queues a copy of `other`'s next scale and streaks.
  void take_next_from(const DeviceDecision& other) const;

  // Returns the address for a kernel on `stream`.
  kernels::Decision* address(c10::Stream stream) const;
  // These return views on the device: the next scale in fp32, and the next floor streak in int64.
  at::Tensor next_scale() const;
  at::Tensor next_floor_streak() const;

  // The first call waits for the device. For a graph output, every call waits for the current stream.
  kernels::Decision read() const;
  // Queues a copy to the host, so that read() then waits only for the step, and not for the work behind it.
  void prefetch() const;

  at::Device device() const { return bytes_.device(); }
  const SharedNames& names() const { return names_; }
  int64_t max_overflows_at_floor() const { return max_overflows_at_floor_; }

 private:
  DeviceDecision(at::Tensor bytes, SharedNames names, int64_t max_overflows_at_floor);
  kernels::Decision download_on(c10::Stream stream) const;

  at::Tensor bytes_;
  c10::Stream stream_;
  SharedNames names_;
  int64_t max_overflows_at_floor_ = 0;
  bool is_graph_output_ = false;
  mutable std::mutex mutex_;
  mutable std::optional<kernels::Decision> on_host_;
  mutable std::optional<HostCopy> prefetched_;
};

using SharedDecision = std::shared_ptr<const DeviceDecision>;

}  // namespace ampguard::internal
