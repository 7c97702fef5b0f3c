// Any optimizer's part of a checkpoint.
#pragma once

#include <torch/optim/optimizer.h>

#include "ampguard/internal/stock_optimizer.h"
#include "ampguard/types.h"

namespace ampguard::internal {

NamedTensors optimizer_state(const torch::optim::Optimizer& optimizer, const StockMasters& masters);

// Throws, with nothing changed, if `state` is not that of such an optimizer.
void load_optimizer_state(torch::optim::Optimizer& optimizer, StockMasters& masters, const NamedTensors& state);

}  // namespace ampguard::internal
