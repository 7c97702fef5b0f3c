#include "tools/release/plot.h"

#include <cmath>
#include <iomanip>
#include <sstream>

namespace ampguard::gate {
namespace {

// The plotting area, within the template's viewBox.
constexpr double kLeft = 56;
constexpr double kWidth = 256;
constexpr double kTop = 20;
constexpr double kHeight = 72;

double value_of(const Step& step, Quantity quantity) {
  if (quantity == Quantity::kScale) return step.scale;
  return (quantity == Quantity::kLoss ? step.loss : step.grad_norm).value_or(NAN);
}

std::string label(double value, Quantity quantity) {
  std::ostringstream text;
  if (quantity == Quantity::kScale && value > 1 && std::exp2(std::ilogb(value)) == value) {
    text << "2^" << std::ilogb(value);
  } else {
    text << std::setprecision(std::abs(value) >= 100 && std::abs(value) < 1e5 ? 5 : 2)
         << (std::abs(value) >= 100 ? std::round(value) : value);
  }
  return text.str();
}

}  // namespace

Json plot(const CheckRun& run, Quantity quantity) {
  double low = INFINITY;
  double high = -INFINITY;
  int64_t most_points = 0;
  for (const Arm* arm : {&run.reported, &run.fixed}) {
    int64_t points = 0;
    for (const Step& step : arm->steps) {
      const double value = value_of(step, quantity);
      if (!std::isfinite(value)) continue;
      low = std::min(low, value);
      high = std::max(high, value);
      most_points = std::max(most_points, ++points);
    }
  }
  if (most_points < 2) return nullptr;

  const bool logarithmic = low > 0 && (quantity == Quantity::kScale || high > 100 * low);
  const auto stretched = [&](double value) { return logarithmic ? std::log(value) : value; };
  const size_t steps = std::max(run.reported.steps.size(), run.fixed.steps.size());
  const auto x_of = [&](size_t index) {
    return std::lround(kLeft + (kWidth * static_cast<double>(index) / static_cast<double>(steps - 1)));
  };
  const auto draw = [&](const Arm& arm) {
    std::string line;
    std::string skips;
    std::string previous;
    for (size_t index = 0; index < arm.steps.size(); ++index) {
      const double value = value_of(arm.steps[index], quantity);
      double up = high > low ? (stretched(value) - stretched(low)) / (stretched(high) - stretched(low)) : 0.5;
      if (!std::isfinite(value)) up = 1;  // a skip with no finite value is marked at the top
      const std::string point =
          std::to_string(x_of(index)) + " " + std::to_string(std::lround(kTop + ((1 - up) * kHeight)));
      if (!arm.steps[index].applied) skips += "M" + point + "m-3 -3l6 6m0 -6l-6 6";
      if (!std::isfinite(value)) {
        previous.clear();
      } else if (point != previous) {
        // With round caps, "h0" makes a lone point visible.
        line += previous.empty() ? "M" + point + "h0" : "L" + point;
        previous = point;
      }
    }
    return Json{{"line", line}, {"skips", skips}};
  };
  return {{"title", std::string(std::array{"loss", "gradient norm", "scale"}.at(static_cast<size_t>(quantity))) +
                        (logarithmic && high > low ? " (log)" : "")},
          {"flat", low == high},
          {"high", label(high, quantity)},
          {"low", label(low, quantity)},
          {"steps", steps},
          {"parting", run.parts_at > 0 ? x_of(std::min<size_t>(run.parts_at, steps) - 1) : 0},
          {"reported", draw(run.reported)},
          {"fixed", draw(run.fixed)}};
}

}  // namespace ampguard::gate
