// The steps of a run, and where two runs part.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ampguard/testing/reference.h"
#include "harness/run.h"

namespace ampguard::harness {

using Curve = std::vector<StepRecord>;

// How far a step may be from one that was recorded in another environment, or by another program.
struct CurveTolerance {
  double loss = 0.01;       // as a share of the recorded value
  double grad_norm = 0.05;  // likewise
  double scale = 4;         // as a factor: at the edge of overflow, one run may halve it where the other doubles it
};

struct Parting {
  int64_t step = 0;  // from 1
  std::string detail;
};

// With no tolerance, bit for bit. Both must always have as many steps, and skip the same ones.
std::optional<Parting> first_parting(const Curve& expected, const Curve& actual,
                                     const std::optional<CurveTolerance>& tolerance);

// A list of [loss, scale, applied, gradient norm].
testing::Json curve_to_json(const Curve& curve);
Curve curve_from_json(const testing::Json& json);

}  // namespace ampguard::harness
