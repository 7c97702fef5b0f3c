#include "ampguard/optim/schedules.h"

#include <iomanip>
#include <numbers>

#include "ampguard/core/internal/checks.h"
#include "ampguard/optim/internal/optimizer_adapter.h"
#include "kernels/ieee.h"

namespace ampguard {
namespace {

// Both curves fall from 1 to 0 as `done` goes from 0 to 1.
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

// With no `decay` the curve stays at the base rate after the warm-up.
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

// The curve goes from `start` to `peak`, with three phases back to `start`, and then to `end`.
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

}  // namespace

Schedule::Schedule(torch::optim::Optimizer& optimizer, Curve factor)
    : Schedule({.description = "a function", .factor = std::move(factor)}, optimizer) {}

Schedule::Schedule(Shape shape, torch::optim::Optimizer& optimizer)
    : LRScheduler(optimizer),
      scheduled_(optimizer),
      shape_(std::move(shape)),
      adapter_(internal::adapter_of(optimizer)),
      factor_(std::make_shared<internal::RateFactor>(internal::RateFactor{.base = shape_.base})),
      steps_seen_(steps_and_applied_steps()) {
  TORCH_CHECK_VALUE(shape_.factor, "ampguard: the schedule's function is empty");
  if (shape_.base) adapter_->check_takes_one_rate("max_lr");
  set_factors(0);
  adapter_->rates().add(optimizer, factor_, shape_.starts_afresh);
}

std::pair<int64_t, int64_t> Schedule::steps_and_applied_steps() const {
  const kernels::Decision last = adapter_->last_decision() ? adapter_->last_decision()->read() : kernels::Decision{};
  return {last.steps, last.applied_steps};
}

void Schedule::set_factors(int64_t step) {
  TORCH_CHECK(factor_->replaced_by.expired(), "ampguard: the schedule ", shape_.description,
              " has been replaced by a newer one of the same optimizer. To multiply them, call newer.chain(older) and "
              "step only the newer.");
  const double factor = shape_.factor(step);
  AMPGUARD_CHECK_OPTION(factor >= 0 && is_finite(factor), c10::str("the schedule's factor at step ", step), factor,
                        "finite and at least 0");
  for (Schedule* other : chained_) other->set_factors(step);
  factor_->value = factor;
  if (shape_.momentum) factor_->momentum = shape_.momentum(step);
  step_count_ = step;
}

void Schedule::chain(Schedule& other) {
  TORCH_CHECK_VALUE(&other != this && &other.scheduled_ == &scheduled_ && other.chained_.empty() &&
                        std::ranges::count(chained_, &other) == 0,
                    "ampguard: chain() takes another schedule of the same optimizer, once, and none that has a chain");
  adapter_->rates().rebase(scheduled_);
  factor_->replaced_by.reset();
  other.factor_->replaced_by.reset();
  chained_.push_back(&other);
  shape_.description += " times " + other.shape_.description;
  go_to(steps_taken());
}

void Schedule::advance() {
  const bool was_changed = adapter_->rates().was_changed(scheduled_);
  // Each such change would multiply the base again, where the program most likely means it for one step.
  TORCH_CHECK(!was_changed || !took_in_a_change_,
              "ampguard: something else has changed the rates before two steps of this schedule in a row. One change "
              "lowers the base rate for good. For a factor that varies, chain() a second Schedule to this one.");
  set_factors(steps_taken() + 1);
  took_in_a_change_ = was_changed;
  adapter_->rates().rebase(scheduled_);
  adapter_->rates().apply(scheduled_);
}

// LibTorch's step() sets the rates that this gives, and then counts one step.
std::vector<double> Schedule::get_lrs() {
  const auto now = steps_and_applied_steps();
  if (now.first == 0 && steps_taken() == 0) {
    // A program may have loaded the optimizer, and be about to step the schedule up to where it was.
    go_to(1);
  } else if (now.first == steps_seen_.first || now.second != steps_seen_.second) {
    advance();
  }
  steps_seen_ = now;
  --step_count_;
  return get_current_lrs();
}

void Schedule::follow_groups() { adapter_->rates().follow_groups(scheduled_); }

void Schedule::go_to(int64_t step, const std::vector<double>& bases) {
  internal::check_at_least("step", step, 0);
  set_factors(step);
  took_in_a_change_ = false;
  std::vector<double> all = adapter_->rates().kept_bases();
  while (all.size() < bases.size()) all.push_back(bases[all.size()]);
  adapter_->rates().set_bases(scheduled_, all);
  adapter_->rates().apply(scheduled_);
  steps_seen_ = steps_and_applied_steps();
}

NamedTensors Schedule::state_dict() const {
  NamedTensors state;
  const internal::StateWriter out(state);
  int64_t steps = steps_taken();
  out.add(internal::Counts{{"steps", &steps}});
  out.add_text("shape", shape_.description);
  out.add_numbers("bases", adapter_->rates().bases(scheduled_));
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
  go_to(steps);
  // The saved rates are set directly, because the saving program may have changed them by hand.
  for (size_t group = 0; group < rates.size(); ++group) groups[group].options().set_lr(rates[group]);
  // A group that had been added, but not yet met by the schedule, was still at its base rate.
  if (rates.size() < groups.size()) {
    const std::vector<double> own = adapter_->rates().kept_bases();
    while (bases.size() < rates.size()) bases.push_back(shape_.base.value_or(rates[bases.size()]));
    while (bases.size() < own.size()) bases.push_back(own[bases.size()]);
  }
  adapter_->rates().set_bases(scheduled_, bases);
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

StepDecay::StepDecay(torch::optim::Optimizer& optimizer, const StepDecayOptions& options)
    : Schedule(
          [&] {
            internal::check_at_least("step_size", options.step_size, 1);
            internal::check_positive("gamma", options.gamma);
            return Shape{
                .description = in_full("StepDecay(step_size ", options.step_size, ", gamma ", options.gamma, ")"),
                .factor =
                    [options](int64_t step) {
                      const int64_t decays = step / options.step_size;
                      return std::pow(options.gamma, decays);
                    },
                .starts_afresh = false};
          }(),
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
