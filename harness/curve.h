// A curve is the steps of a training run. This header finds where two curves diverge.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ampguard/testing/reference.h"
#include "harness/run.h"

namespace ampguard::harness {

using Curve = std::vector<StepRecord>;

// A CurveTolerance says how far a step may be from one that was recorded in another environment, or by another program.
struct CurveTolerance {
  double loss = 0.01;       // The loss may be off by this share of the recorded value.
  double grad_norm = 0.05;  // The gradient norm may be off by this share of the recorded value.
  // The scale may be off by this factor. At the edge of overflow, one run may halve it where the other doubles it.
  double scale = 4;
};

struct Divergence {
  int64_t step = 0;  // Steps are counted from 1.
  std::string detail;
};

// With no tolerance, the curves have to agree bit for bit. They must always have as many steps, and skip the same ones.
std::optional<Divergence> first_divergence(const Curve& expected, const Curve& actual,
                                           const std::optional<CurveTolerance>& tolerance);

// In JSON, a curve is a list of [loss, scale, applied, gradient norm].
testing::Json curve_to_json(const Curve& curve);
Curve curve_from_json(const testing::Json& json);

}  // namespace ampguard::harness
