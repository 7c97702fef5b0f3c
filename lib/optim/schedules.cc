#include "ampguard/optim/schedules.h"

#include <torch/optim.h>

#include <iomanip>
#include <numbers>

#include "ampguard/base/internal/checks.h"
#include "ampguard/checkpoint/internal/state.h"
#include "kernels/ieee.h"

namespace ampguard {
namespace {

// From 1 to 0 as `done` goes from 0 to 1.
double falling_cosine(double done) { return (1 + std::cos(std::numbers::pi * done)) / 2; }
double falling_line(double done) { return 1 - done; }

template <class... Words>
std::string in_full(const Words&... words) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  ((text << std::setprecision(15) << std::boolalpha) << ... << words);
  return text.str();
}

std::string describe(const char* name, const WarmupOptions& options) {
  return in_full(name, "(warmup ", options.warmup, ", steps ", options.steps, ", end_factor ", options.end_factor,
                 ", from_zero ", options.from_zero, ")");
}

// With no `decay` it stays at the base rate.
Schedule::Curve warm_up_and(double (*decay)(double), const WarmupOptions& options) {
  internal::check_at_least("warmup", options.warmup, 0);
  internal::check_non_negative("end_factor", options.end_factor);
  if (decay != nullptr) internal::check_at_least("steps", options.steps, std::max<int64_t>(options.warmup, 1));
  return [decay, options](int64_t step) {
    if (step < options.warmup)
      return static_cast<double>(step + (options.from_zero ? 0 : 1)) / static_cast<double>(options.warmup);
    if (decay == nullptr) return 1.0;
    if (step >= options.steps) return options.end_factor;
    const double done =
        static_cast<double>(step - options.warmup) / static_cast<double>(options.steps - options.warmup);
    return options.end_factor + ((1 - options.end_factor) * decay(done));
  };
}

// It goes from `start` to `peak`, with three phases back to `start`, and then to `end`.
Schedule::Curve one_cycle(const OneCycleOptions& options, double start, double peak, double end) {
  internal::check_at_least("steps", options.steps, 1);
  AMPGUARD_CHECK_OPTION(options.pct_start >= 0 && options.pct_start <= 1, "pct_start", options.pct_start,
                        "from 0 to 1");
  const double rise = options.pct_start * static_cast<double>(options.steps);
  std::vector<std::pair<double, double>> corners = {{0, start}, {rise - 1, peak}};
  if (options.three_phase) corners.emplace_back((2 * rise) - 2, start);
  corners.emplace_back(options.steps - 1, end);
  return [corners, fall = options.linear ? falling_line : falling_cosine](int64_t step) {
    for (size_t next = 1; next < corners.size(); ++next) {
      const auto [from, to] = std::pair(corners[next - 1], corners[next]);
      if (static_cast<double>(step) > to.first || to.first == from.first) continue;
      return to.second +
             ((from.second - to.second) * fall((static_cast<double>(step) - from.first) / (to.first - from.first)));
    }
    return corners.back().second;
  };
}

double* momentum_in(torch::optim::OptimizerOptions& options) {
  namespace optim = torch::optim;
  if (auto* its = dynamic_cast<optim::SGDOptions*>(&options)) return &its->momentum();
  if (auto* its = dynamic_cast<optim::RMSpropOptions*>(&options)) return &its->momentum();
  if (auto* its = dynamic_cast<optim::AdamOptions*>(&options)) return &std::get<0>(its->betas());
  if (auto* its = dynamic_cast<optim::AdamWOptions*>(&options)) return &std::get<0>(its->betas());
  TORCH_CHECK_VALUE(false, "ampguard: this optimizer has no momentum to cycle; set cycle_momentum = false");
}

}  // namespace

Schedule::Schedule(torch::optim::Optimizer& optimizer, Curve factor)
    : Schedule({.description = "a function", .factor = std::move(factor)}, optimizer) {}

Schedule::Schedule(Shape shape, torch::optim::Optimizer& optimizer)
    : LRScheduler(optimizer), scheduled_(optimizer), shape_(std::move(shape)) {
  TORCH_CHECK_VALUE(shape_.factor, "ampguard: the schedule's function is empty");
  go_to(0);
  if (std::ranges::count(bases_, 0) == std::ssize(bases_)) {
    TORCH_WARN("ampguard: the schedule's base rates are all 0; has another schedule already set them?");
  }
}

std::vector<double> Schedule::rates_at(int64_t step) {
  const double factor = shape_.factor(step);
  AMPGUARD_CHECK_OPTION(factor >= 0 && is_finite(factor), c10::str("the schedule's factor at step ", step), factor,
                        "finite and at least 0");
  std::vector<double> rates;
  for (auto& group : scheduled_.param_groups()) {
    if (shape_.momentum) *momentum_in(group.options()) = shape_.momentum(step);
    if (rates.size() == bases_.size()) bases_.push_back(shape_.base.value_or(group.options().get_lr()));
    rates.push_back(bases_[rates.size()] * factor);
  }
  bases_.resize(rates.size());
  return rates;
}

// LibTorch asks after a step and before it counts that step.
std::vector<double> Schedule::get_lrs() { return rates_at(steps_taken() + 1); }

void Schedule::follow_groups() {
  const size_t known = bases_.size();
  if (known == scheduled_.param_groups().size()) return;
  const std::vector<double> rates = rates_at(steps_taken());
  for (size_t group = known; group < rates.size(); ++group)
    scheduled_.param_groups()[group].options().set_lr(rates[group]);
}

void Schedule::go_to(int64_t step, const std::vector<double>& bases) {
  internal::check_at_least("step", step, 0);
  while (bases_.size() < bases.size()) bases_.push_back(bases[bases_.size()]);
  for (size_t group = 0; const double rate : rates_at(step)) scheduled_.param_groups()[group++].options().set_lr(rate);
  step_count_ = step;
}

NamedTensors Schedule::state_dict() const {
  NamedTensors state;
  const internal::StateWriter out(state);
  int64_t steps = steps_taken();
  out.add(internal::Counts{{"steps", &steps}});
  out.add_text("shape", shape_.description);
  out.add_numbers("bases", bases_);
  out.add_numbers("rates", get_current_lrs());
  return state;
}

void Schedule::load_state_dict(const NamedTensors& state) {
  const internal::StateReader in(state, "ampguard: the schedule's saved state");
  TORCH_CHECK_VALUE(in.text("shape") == shape_.description, "ampguard: the saved schedule is ", in.text("shape"),
                    ", and this one is ", shape_.description, ". To go on all the same, load it with other_rates.");
  int64_t steps = 0;
  in.read({{"steps", &steps}});
  const std::vector<double> rates = in.numbers("rates");
  std::vector<double> bases = in.numbers("bases");
  auto& groups = scheduled_.param_groups();
  TORCH_CHECK_VALUE(rates.size() <= groups.size(), "ampguard: the schedule was saved with ", rates.size(),
                    " parameter groups, and the optimizer has ", groups.size());
  // A group that had been added, but not yet seen by the schedule, was still at its base rate.
  const size_t seen = bases.size();
  for (size_t group = seen; group < rates.size(); ++group) bases.push_back(shape_.base.value_or(rates[group]));
  go_to(steps, std::exchange(bases_, bases));
  // The program may have set them itself.
  for (size_t group = 0; group < rates.size(); ++group) groups[group].options().set_lr(rates[group]);
  if (seen < rates.size() && rates.size() == groups.size()) bases_.resize(seen);
}

WarmupCosine::WarmupCosine(torch::optim::Optimizer& optimizer, const WarmupOptions& options)
    : Schedule({.description = describe("WarmupCosine", options), .factor = warm_up_and(falling_cosine, options)},
               optimizer) {}

WarmupLinear::WarmupLinear(torch::optim::Optimizer& optimizer, const WarmupOptions& options)
    : Schedule({.description = describe("WarmupLinear", options), .factor = warm_up_and(falling_line, options)},
               optimizer) {}

WarmupConstant::WarmupConstant(torch::optim::Optimizer& optimizer, const WarmupOptions& options)
    : Schedule({.description = describe("WarmupConstant", options), .factor = warm_up_and(nullptr, options)},
               optimizer) {}

OneCycle::OneCycle(torch::optim::Optimizer& optimizer, const OneCycleOptions& options)
    : Schedule(
          [&] {
            internal::check_positive("div_factor", options.div_factor);
            internal::check_positive("final_div_factor", options.final_div_factor);
            internal::check_fraction("base_momentum", options.base_momentum);
            internal::check_fraction("max_momentum", options.max_momentum);
            if (options.max_lr) internal::check_positive("max_lr", *options.max_lr);
            const double start = 1 / options.div_factor;
            return Shape{.description = in_full("OneCycle(steps ", options.steps, ", pct_start ", options.pct_start,
                                                ", linear ", options.linear, ", div_factors ", options.div_factor,
                                                " and ", options.final_div_factor, ", three_phase ",
                                                options.three_phase, ", cycle_momentum ", options.cycle_momentum,
                                                " from ", options.base_momentum, " to ", options.max_momentum, ")"),
                         .factor = one_cycle(options, start, 1, start / options.final_div_factor),
                         .momentum = options.cycle_momentum ? one_cycle(options, options.max_momentum,
                                                                        options.base_momentum, options.max_momentum)
                                                            : nullptr,
                         .base = options.max_lr};
          }(),
          optimizer) {}

}  // namespace ampguard
