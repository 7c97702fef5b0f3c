// The tables that the kernels of a step read, as they are on a device.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <optional>
#include <span>
#include <vector>

#include "kernels/step.h"

namespace ampguard::internal {

class Tables {
 public:
  // Sends only the tables that differ from what was last sent, and does not wait.
  void send(at::Device device, std::span<const kernels::TensorSlot> tensors,
            std::span<const kernels::GroupRule> groups);
  // In place. A group that the table does not have is passed over.
  void send_group(size_t index, const kernels::GroupRule& rule);

  // A step with its tables filled in, for kernels on `stream`.
  kernels::Step step_on(c10::Stream stream) const;
  const std::vector<kernels::TensorSlot>& tensors() const { return tensors_; }

 private:
  std::optional<at::Device> device_;
  std::vector<kernels::TensorSlot> tensors_;
  std::vector<kernels::GroupRule> groups_;
  int32_t chunk_count_ = 0;
  at::Tensor tensor_table_;
  at::Tensor group_table_;
  at::Tensor chunk_table_;
  at::Tensor partials_;
  at::Tensor coefficients_;
};

}  // namespace ampguard::internal
