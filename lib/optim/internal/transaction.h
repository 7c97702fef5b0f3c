// A Transaction runs the three kernels of a step over a set of tensors: measure sums the gradients' squares, decide
// chooses whether to apply the step, and commit applies it. The host never waits for them.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "ampguard/core/internal/graph_capture.h"
#include "ampguard/core/types.h"
#include "ampguard/optim/internal/device_decision.h"
#include "kernels/step.h"

namespace ampguard::internal {

// This buffer holds `count` kernels::FoundInf on the device, one for each of a gradient's first chunks.
struct FoundInfBuffer {
  at::Tensor bytes = {};
  int32_t count = 0;
};

// A loss scale gives these inputs to a step. kernels::Step explains `pending` and `earlier`.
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
  // The list is empty, or has a buffer or a null for each tensor.
  std::span<const FoundInfBuffer* const> found_inf = {};
  kernels::SpikeRule spikes = {};
};

// An optimizer gives these inputs to a step.
struct UpdateInputs {
  at::Tensor progress;  // This int64 tensor holds a kernels::Progress for each tensor of the step.
  double max_norm = 0;
  double max_value = 0;
  double one_minus_ema_decay = 0;
  // With several ranks, this function takes the bytes of the decision on this rank's gradients, and returns those of
  // the decisions that count.
  std::function<at::Tensor(const at::Tensor&)> exchange_decisions = nullptr;
  // If any tensor has a direction, this function is called once those are written. It may throw, and then nothing
  // changes.
  std::function<void()> orthogonalize = nullptr;
};

// Returns a view of the real numbers that a dense or COO gradient stores.
at::Tensor real_view_of(const at::Tensor& gradient);

// The tables that the kernels of a step read are kept on the device from one step to the next.
class StepTables {
 public:
  // Sends only the tables that differ from what was last sent, and does not wait.
  void send(at::Device device, std::span<const kernels::TensorSlot> tensors,
            std::span<const kernels::GroupRule> groups);
  // Overwrites one group's row in place. A group that the table does not have is passed over.
  void send_group(size_t index, const kernels::GroupRule& rule);

  // Returns a step with its tables filled in, for kernels on `stream`.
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

class Transaction {
 public:
  // The caller fills these before each run.
  std::vector<kernels::TensorSlot> tensors;
  std::vector<kernels::GroupRule> groups;
  SharedNames names;

  // Queues the kernels and returns without waiting. With no `update` it only checks the gradients.
  SharedDecision run(const ScaleInputs& inputs, const std::optional<UpdateInputs>& update);

  // Checks the gradients of any parameters, whatever their types and layouts, and takes no step.
  SharedDecision check(const Tensors& parameters, const SharedNames& their_names, const ScaleInputs& inputs);

  // Returns the decision of the last run or replay, which is null before the first.
  const SharedDecision& latest() const { return latest_; }

  // Returns whether a CUDA graph that holds a run is still alive.
  bool is_in_graphs() const;
  void send_to_graphs(size_t group, const kernels::GroupRule& rule);
  // Throws if such a graph is alive. `change` names something that its replays could not follow.
  void refuse_while_in_graphs(const char* change) const;

 private:
  // A captured run points to all of this, which therefore has to live as long as its graph.
  struct Captured {
    StepTables tables;
    ScaleInputs inputs;
    SharedDecision decision;
    CapturedGraphs graph = {};
  };

  const Captured& capture(const ScaleInputs& inputs);
  void refuse_moved_weights() const;
  void make_latest_copy(const ScaleInputs& inputs);

  StepTables tables_;
  std::vector<Captured> captured_;
  SharedDecision latest_copy_;  // Every run and every replay overwrites this decision.
  SharedDecision latest_;
};

}  // namespace ampguard::internal
