#include "harness/curve.h"

#include <algorithm>
#include <cmath>

#include "kernels/ieee.h"

namespace ampguard::harness {
namespace {

using testing::Json;

// JSON has no infinity or NaN.
Json to_json(std::optional<double> value) {
  if (!value) return nullptr;
  return is_finite(*value) ? Json(*value) : Json(c10::str(*value));
}

std::optional<double> from_json(const Json& value) {
  return value.is_null() ? std::nullopt : std::optional(testing::to_number(value));
}

bool within(std::optional<double> expected, std::optional<double> actual, double share) {
  if (!expected || !actual) return expected == actual;
  if (!is_finite(*expected)) return !is_finite(*actual);
  return std::abs(*actual - *expected) <= share * std::abs(*expected);
}

std::string difference(const StepRecord& expected, const StepRecord& actual, const CurveTolerance& tolerance) {
  const auto describe = [](const char* quantity, std::optional<double> was, std::optional<double> is) {
    return c10::str("the ", quantity, " is ", to_json(is), " and was ", to_json(was));
  };
  const auto bound = [](const char* field, double share) {
    return share > 0 ? c10::str(", and the tolerance's .", field, " allows ", 100 * share, "% of that") : "";
  };
  if (!within(expected.loss, actual.loss, tolerance.loss)) {
    return describe("loss", expected.loss, actual.loss) + bound("loss", tolerance.loss);
  }
  if (expected.applied != actual.applied)
    return actual.applied ? "it is applied and was skipped" : "it is skipped and was applied";
  if (!within(expected.grad_norm, actual.grad_norm, tolerance.grad_norm)) {
    return describe("gradient norm", expected.grad_norm, actual.grad_norm) + bound("grad_norm", tolerance.grad_norm);
  }
  const bool scale_holds =
      actual.scale <= expected.scale * tolerance.scale && expected.scale <= actual.scale * tolerance.scale;
  if (scale_holds) return "";
  return describe("scale", expected.scale, actual.scale) +
         (tolerance.scale > 1 ? c10::str(", and the tolerance's .scale allows a factor of ", tolerance.scale) : "");
}

}  // namespace

std::optional<Divergence> first_divergence(const Curve& expected, const Curve& actual,
                                           const std::optional<CurveTolerance>& tolerance) {
  constexpr CurveTolerance kExact = {.loss = 0, .grad_norm = 0, .scale = 1};
  const int64_t shared = std::min(std::ssize(expected), std::ssize(actual));
  for (int64_t step = 0; step < shared; ++step) {
    const std::string detail = difference(expected[step], actual[step], tolerance.value_or(kExact));
    if (!detail.empty()) return Divergence{step + 1, detail};
  }
  if (expected.size() == actual.size()) return std::nullopt;
  return Divergence{shared + 1, c10::str("the run has ", actual.size(), " steps and had ", expected.size())};
}

Json curve_to_json(const Curve& curve) {
  Json steps = Json::array();
  for (const StepRecord& step : curve) {
    steps.push_back({to_json(step.loss), to_json(step.scale), step.applied, to_json(step.grad_norm)});
  }
  return steps;
}

Curve curve_from_json(const Json& json) {
  Curve curve;
  for (const Json& step : json.get<Json::array_t>()) {
    curve.push_back({.loss = from_json(step.at(0)),
                     .scale = testing::to_number(step.at(1)),
                     .applied = step.at(2).get<bool>(),
                     .grad_norm = from_json(step.at(3))});
  }
  return curve;
}

}  // namespace ampguard::harness
