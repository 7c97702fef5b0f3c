// What the Trainer needs of its own scaler beyond the public calls.
#pragma once

#include "ampguard/amp/grad_scaler.h"
#include "ampguard/optim/internal/stock_optimizer.h"

namespace ampguard::internal {

struct ScalerAccess {
  static StockSupplies& supplies(const GradScaler& scaler);
  // For an owner that gives it only gradients of the current scale, so that it need not keep track of them.
  static void trust_gradients(GradScaler& scaler);
  static int64_t calls_of_scale(const GradScaler& scaler);
  static bool can_back_off(const GradScaler& scaler);
  static bool is_inside_an_iteration(const GradScaler& scaler);
  static at::Device device(const GradScaler& scaler);
  // step(), for gradients that the caller has already divided by the scale.
  static StepResult step_unscaled(GradScaler& scaler, torch::optim::Optimizer& optimizer);
  // Until abandon() or update(), a step is called off on the device unless this fp32 scalar is finite. It then leaves
  // the gradients' values as they were.
  static void step_only_if_finite(GradScaler& scaler, const at::Tensor& witness);
  // Between iterations: goes on as though the iteration that began at `state` had overflowed.
  static void back_off_from(GradScaler& scaler, const GradScalerState& state);
};

}  // namespace ampguard::internal
