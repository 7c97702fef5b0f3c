// Runs measure, decide and commit over a set of tensors, and keeps their tables on the device between steps.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <vector>

#include "ampguard/step/internal/verdict_cell.h"
#include "kernels/step.h"

namespace ampguard::internal {

// What a scaler brings to a step. kernels::Step explains `pending` and `earlier`.
struct Scaling {
  at::Device device = at::kCPU;
  kernels::ScalePolicy policy = {};
  int64_t max_overflows_at_floor = 50;
  SharedVerdict scale = nullptr;
  SharedVerdict pending = nullptr;
  SharedVerdict earlier = nullptr;
  double divisor = 1;
  bool already_unscaled = false;
  bool keeps_squares = false;
};

// What an optimizer brings.
struct Update {
  at::Tensor progress;  // kernels::Progress for each tensor, as int64
  double max_norm = 0;
  double max_value = 0;
  double average_take = 0;
  // With several ranks: from the bytes of a verdict on this rank's gradients to those of the verdicts that count.
  std::function<at::Tensor(const at::Tensor&)> share = nullptr;
};

kernels::DType kernel_type(at::ScalarType type);

class Transaction {
 public:
  // The caller fills these before each run.
  std::vector<kernels::TensorSlot> tensors;
  std::vector<kernels::GroupRule> groups;
  Names names;

  // Queues the phases and returns without waiting. With no `update` it only judges the gradients.
  SharedVerdict run(const Scaling& scaling, const std::optional<Update>& update);

 private:
  // An array on the device, sent again only when it differs from what was last sent.
  struct Mirror {
    std::vector<char> sent;
    at::Tensor bytes;
    void sync(at::Device device, const void* data, size_t size);
  };

  void sync_tables(at::Device device);

  std::optional<at::Device> device_;
  std::vector<int64_t> sizes_;
  int32_t chunk_count_ = 0;
  Mirror tensor_table_;
  Mirror group_table_;
  at::Tensor chunk_table_;
  at::Tensor partials_;
  at::Tensor coefficients_;
};

}  // namespace ampguard::internal
