// The geometry of one small chart: a quantity by step, for the reported arm and the fixed one.
#pragma once

#include <cstdint>

#include "tools/release/json.h"
#include "tools/release/results.h"

namespace ampguard::gate {

enum class Quantity : uint8_t { kLoss, kGradNorm, kScale };

// Labels and SVG path data for the page's template. Null unless an arm has two finite values.
Json plot(const CheckRun& run, Quantity quantity);

}  // namespace ampguard::gate
