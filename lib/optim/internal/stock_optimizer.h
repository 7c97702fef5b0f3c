// The parts of a step, one at a time, for any torch::optim optimizer.
#pragma once

#include <unordered_map>

#include "ampguard/optim/internal/stepper.h"

namespace ampguard::internal {

// What a scaler keeps for the optimizers that keep nothing for it.
struct StockSupplies {
  // fp32 masters for narrow parameters. On the narrow values themselves, LibTorch's Adam gives NaN in fp16 and loses
  // its updates in bf16.
  struct Master {
    at::Tensor parameter;
    at::Tensor values;
    std::shared_ptr<void> entry;  // in the directory through which load_weights() finds it
  };
  void set_master(const at::Tensor& parameter, const at::Tensor& values);
  // Of `parameters`, by position.
  void save_masters(const Tensors& parameters, const StateWriter& out) const;
  Part::Restore check_masters(const Tensors& parameters, const StateReader& in);

  std::unordered_map<const void*, Master> masters;
  Clipping clipping;  // only a Trainer sets it
  Transaction inspection;
  bool step_was_torn = false;  // an optimizer threw after it had begun to write
};

// The one place that asks whether an optimizer is ours. Both arguments must outlive the result.
std::shared_ptr<Stepper> stepper_for(torch::optim::Optimizer& optimizer, StockSupplies& supplies);
// The same, also for an optimizer that can only be saved and loaded.
std::shared_ptr<Stepper> stepper_for_state_of(torch::optim::Optimizer& optimizer, StockSupplies& supplies);

// Measure and decide, on gradients that have been unscaled.
SharedVerdict judge_gradients(const Tensors& parameters, const Names& names, Transaction& transaction,
                              const Scaling& scaling);

}  // namespace ampguard::internal
