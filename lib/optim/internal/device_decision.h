// One decision in device memory, written once. The scale that follows from it is part of it, so a scaler moves on
// by pointing at a newer cell, with no launch and no wait. The exception is a cell of CUDA graphs, whose replays write
// it again and again.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "kernels/step.h"

namespace ampguard::internal {

using SharedNames = std::shared_ptr<const std::vector<std::string>>;

class DeviceDecision {
 public:
  // For the decide kernel to fill on the current stream. `names` are those of the step's tensors.
  DeviceDecision(at::Device device, SharedNames names, int64_t max_overflows_at_floor);
  // One that the host knows: a scale to start from, or what a checkpoint held.
  DeviceDecision(at::Device device, const kernels::Decision& known, SharedNames names = nullptr,
                 int64_t max_overflows_at_floor = INT64_MAX);

  // A cell of graphs, over the same memory.
  std::shared_ptr<const DeviceDecision> for_graphs() const { return for_graphs(*this); }
  // The same, with the names and the limit of `like`.
  std::shared_ptr<const DeviceDecision> for_graphs(const DeviceDecision& like) const;
  bool is_of_graphs() const { return is_of_graphs_; }
  // Queues a copy of `other`'s next scale and streaks.
  void take_next_from(const DeviceDecision& other) const;

  // For a kernel on `stream`.
  kernels::Decision* address(c10::Stream stream) const;
  // The next scale, as an fp32 scalar on the device.
  at::Tensor next_scale() const;
  // Likewise, as an int64.
  at::Tensor next_floor_streak() const;

  // The first call waits for the device. In a cell of graphs each does, for the current stream.
  kernels::Decision read() const;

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
  bool is_of_graphs_ = false;
  mutable std::mutex readers_;
  mutable std::optional<kernels::Decision> on_host_;
};

using SharedDecision = std::shared_ptr<const DeviceDecision>;

}  // namespace ampguard::internal
