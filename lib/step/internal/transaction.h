// Runs measure, decide and commit over a set of tensors, and keeps their tables on the device between steps.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <vector>

#include "ampguard/step/internal/tables.h"
#include "ampguard/step/internal/verdict_cell.h"
#include "kernels/step.h"

namespace ampguard::internal {

// What a scaler brings to a step. kernels::Step explains `pending`, `earlier` and `only_if_finite`.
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
  at::Tensor only_if_finite = {};

  // A graph reads the scale at one address, so from the first capture on it stays where it is, and is overwritten.
  void hold_scale_for_graphs() {
    if (!scale->is_of_graphs()) scale = scale->for_graphs();
  }
  void move_scale_to(const SharedVerdict& next) {
    if (scale && scale->is_of_graphs()) {
      scale->take_next_from(*next);
    } else {
      scale = next;
    }
  }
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

class Transaction {
 public:
  // The caller fills these before each run.
  std::vector<kernels::TensorSlot> tensors;
  std::vector<kernels::GroupRule> groups;
  Names names;

  // Queues the phases and returns without waiting. With no `update` it only judges the gradients.
  SharedVerdict run(const Scaling& scaling, const std::optional<Update>& update);

  // Whether a run has been captured in a CUDA graph since the last were retired.
  bool is_in_graphs() const { return retired_ < captured_.size(); }
  void send_to_graphs(size_t group, const kernels::GroupRule& rule);
  // For a change that those graphs cannot follow: warns, and their replays skip the step from now on.
  void retire_graphs(const char* why);

 private:
  // All that a captured run points to. Nothing tells when a graph is gone, so this lives as long as the transaction.
  struct Captured {
    Tables tables;
    Scaling scaling;
    SharedVerdict verdict;
  };

  const Captured& capture(const Scaling& scaling);
  void retire_graphs_if_weights_moved();

  Tables tables_;
  std::vector<Captured> captured_;
  size_t retired_ = 0;  // how many of them, from the first on
};

}  // namespace ampguard::internal
