// The contenders are five ways to do the tail of a step: the finite check, unscaling, clipping by the norm, the update
// and the write-back.
#pragma once

#include <functional>
#include <string>

#include "ampguard/core/types.h"
#include "tools/bench/workloads.h"

namespace ampguard::bench {

inline constexpr double kScale = 1024;

struct Contender {
  std::function<void(const Tensors&)> take_gradients;
  std::function<void()> step;
  std::function<Tensors()> masters;
};

// `name` is ours (as a Trainer steps), scaler (as a loop with a GradScaler does), stock, chain or tuned.
Contender make_contender(const std::string& name, const Tensors& initial_weights, const Workload& workload);

}  // namespace ampguard::bench
