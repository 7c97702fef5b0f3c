// Runs measure, decide and commit over a set of tensors, and keeps their tables on the device between steps.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "ampguard/core/internal/graph_capture.h"
#include "ampguard/core/types.h"
#include "ampguard/optim/internal/device_decision.h"
#include "ampguard/optim/internal/step_tables.h"
#include "kernels/step.h"

namespace ampguard::internal {

// The first `count` of a gradient's kernels::FoundInf, as bytes on the device.
struct NotedOverflows {
  at::Tensor bytes = {};
  int32_t count = 0;
};

// What a loss scale brings to a step. kernels::Step explains `pending` and `earlier`.
struct ScaleInputs {
  at::Device device = at::kCPU;
  kernels::ScalePolicy policy = {};
  int64_t max_overflows_at_floor = 50;
  SharedDecision scale = nullptr;
  SharedDecision pending = nullptr;
  SharedDecision earlier = nullptr;
  double divisor = 1;
  bool already_unscaled = false;
  bool keeps_squares = false;
  std::span<const NotedOverflows* const> overflows = {};  // one or a null for each tensor, or none at all
};

// What an optimizer brings.
struct Update {
  at::Tensor progress;  // kernels::Progress for each tensor, as int64
  double max_norm = 0;
  double max_value = 0;
  double one_minus_ema_decay = 0;
  // With several ranks: from the bytes of a decision on this rank's gradients to those of the decisions that count.
  std::function<at::Tensor(const at::Tensor&)> share = nullptr;
};

class Transaction {
 public:
  // The caller fills these before each run.
  std::vector<kernels::TensorSlot> tensors;
  std::vector<kernels::GroupRule> groups;
  SharedNames names;

  // Queues the phases and returns without waiting. With no `update` it only judges the gradients.
  SharedDecision run(const ScaleInputs& scaling, const std::optional<Update>& update);

  SharedDecision check(const Tensors& parameters, const SharedNames& their_names, const ScaleInputs& scaling);

  // Of the last run or replay, and null before the first.
  const SharedDecision& latest() const { return latest_; }

  // Whether a CUDA graph that holds a run is still alive.
  bool is_in_graphs() const;
  void send_to_graphs(size_t group, const kernels::GroupRule& rule);
  // Throws if it is. `change` is one that those graphs could not follow.
  void refuse_while_in_graphs(const char* change) const;

 private:
  // All that a captured run points to.
  struct Captured {
    Tables tables;
    ScaleInputs scaling;
    SharedDecision decision;
    CapturedGraphs graph = {};
  };

  const Captured& capture(const ScaleInputs& scaling);
  void refuse_moved_weights() const;
  void make_running_copy(const ScaleInputs& scaling);

  Tables tables_;
  std::vector<Captured> captured_;
  SharedDecision running_copy_;  // which every run and replay overwrites
  SharedDecision latest_;
};

}  // namespace ampguard::internal
