#include "ampguard/amp/grad_scaler.h"

#include <ATen/TensorOperators.h>
#include <torch/optim/optimizer.h>

#include <atomic>
#include <unordered_map>

#include "ampguard/base/internal/checks.h"
#include "ampguard/base/internal/device.h"
#include "ampguard/base/internal/precision.h"
#include "ampguard/optim/internal/stock_optimizer.h"

namespace ampguard {
namespace {

constexpr const char* kOrder =
    " The order is: scale(loss).backward() for every loss; then for each optimizer unscale() at most once and "
    "step() once; then update() once.";

kernels::ScalePolicy make_policy(const GradScalerOptions& options) {
  constexpr double kSmallest = std::numeric_limits<float>::min();
  constexpr double kLargest = std::numeric_limits<float>::max();
  AMPGUARD_CHECK_OPTION(options.growth_factor >= 1 && options.growth_factor <= kLargest, "growth_factor",
                        options.growth_factor, "finite and at least 1");
  AMPGUARD_CHECK_OPTION(options.backoff_factor > 0 && options.backoff_factor < 1, "backoff_factor",
                        options.backoff_factor, "above 0 and below 1");
  internal::check_at_least("growth_interval", options.growth_interval, 1);
  internal::check_at_least("hysteresis", options.hysteresis, 1);
  internal::check_at_least("max_overflows_at_floor", options.max_overflows_at_floor, 1);
  for (const auto& [name, value] :
       {std::pair("init_scale", options.init_scale), std::pair("min_scale", options.min_scale),
        std::pair("max_scale", options.max_scale)}) {
    AMPGUARD_CHECK_OPTION(value >= kSmallest && value <= kLargest, name, value, "a positive number that fits fp32");
  }
  if (!options.enabled) return {};
  if (!options.dynamic) {
    const auto fixed = static_cast<float>(options.init_scale);
    return {.min_scale = fixed, .max_scale = fixed};
  }
  AMPGUARD_CHECK_OPTION(
      options.init_scale >= options.min_scale && options.init_scale <= options.max_scale, "init_scale",
      options.init_scale,
      c10::str("between min_scale (", options.min_scale, ") and max_scale (", options.max_scale, ")"));
  return {.growth_factor = options.growth_factor,
          .backoff_factor = options.backoff_factor,
          .min_scale = static_cast<float>(options.min_scale),
          .max_scale = static_cast<float>(options.max_scale),
          .growth_interval = options.growth_interval,
          .hysteresis = options.hysteresis};
}

}  // namespace

struct GradScaler::Impl {
  // One optimizer's part in the current iteration.
  struct Turn {
    internal::SharedVerdict after_unscaling;
    bool stepped = false;
  };

  internal::Scaling scaling_for(const Turn& turn, int64_t count) const {
    internal::Scaling result = scaling;
    result.earlier = turn.after_unscaling;
    result.already_unscaled = turn.after_unscaling != nullptr;
    result.divisor = static_cast<double>(count);
    return result;
  }

  Turn turn_of(const torch::optim::Optimizer& optimizer) const {
    const auto found = turns.find(&optimizer);
    return found != turns.end() ? found->second : Turn{};
  }

  GradScalerOptions options;
  internal::Scaling scaling;
  std::unordered_map<const torch::optim::Optimizer*, Turn> turns;
  internal::StockSupplies supplies;
  // Optimizers between unscale() and step(). Shared with hooks, which run on autograd's threads.
  std::shared_ptr<std::atomic<int>> awaiting_step = std::make_shared<std::atomic<int>>(0);
};

GradScaler::GradScaler(at::Device device, const GradScalerOptions& options) : impl_(std::make_unique<Impl>()) {
  impl_->options = options;
  impl_->scaling = {.device = internal::resolve_device(device),
                    .policy = make_policy(options),
                    .max_overflows_at_floor = options.max_overflows_at_floor};
  load_state({.scale = options.enabled ? options.init_scale : 1});
}

GradScaler::~GradScaler() = default;
GradScaler::GradScaler(GradScaler&&) noexcept = default;
GradScaler& GradScaler::operator=(GradScaler&&) noexcept = default;

at::Tensor GradScaler::scale(const at::Tensor& loss) const {
  TORCH_CHECK_VALUE(loss.defined(),
                    "ampguard: scale() was given an undefined loss. With no loss, call neither "
                    "scale() nor backward(); step() then reports a skip.");
  at::Tensor scaled = internal::widened(loss) * impl_->scaling.scale->next_scale().to(loss.device());
  if (scaled.requires_grad()) {
    scaled.register_hook([awaiting_step = impl_->awaiting_step](const at::Tensor& /*gradient*/) {
      TORCH_CHECK(*awaiting_step == 0,
                  "ampguard: backward() after unscale() would add scaled gradients to unscaled ones.", kOrder);
    });
  }
  return scaled;
}

void GradScaler::unscale(torch::optim::Optimizer& optimizer, int64_t count) {
  internal::check_at_least("count", count, 1);
  Impl::Turn turn = impl_->turn_of(optimizer);
  TORCH_CHECK(!turn.stepped, "ampguard: unscale() after step() on the same optimizer.", kOrder);
  TORCH_CHECK(!turn.after_unscaling, "ampguard: unscale() twice on the same optimizer.", kOrder);

  internal::unscale_gradients(optimizer, impl_->scaling_for(turn, count));
  internal::Scaling unscaled = impl_->scaling;
  unscaled.already_unscaled = true;
  turn.after_unscaling =
      internal::judge_gradients(*internal::stepper_of(*this, optimizer), impl_->supplies.inspection, unscaled);
  impl_->scaling.pending = turn.after_unscaling;
  impl_->turns[&optimizer] = turn;
  ++*impl_->awaiting_step;
}

StepResult GradScaler::step(torch::optim::Optimizer& optimizer, int64_t count) {
  internal::check_at_least("count", count, 1);
  Impl::Turn turn = impl_->turn_of(optimizer);
  TORCH_CHECK(!turn.stepped, "ampguard: step() twice on the same optimizer.", kOrder);
  TORCH_CHECK(count == 1 || !turn.after_unscaling,
              "ampguard: after unscale(), the count goes to unscale(), not step()");

  const std::shared_ptr<internal::Stepper> stepper = internal::stepper_of(*this, optimizer);
  const bool unscales_now = !stepper->is_fused() && !turn.after_unscaling;
  if (unscales_now) unscale(optimizer, std::exchange(count, 1));
  turn = impl_->turn_of(optimizer);
  internal::Scaling scaling = impl_->scaling_for(turn, count);
  scaling.just_judged = unscales_now;
  const internal::SharedVerdict verdict = stepper->step(scaling);
  if (turn.after_unscaling) --*impl_->awaiting_step;
  impl_->scaling.pending = verdict;
  impl_->turns[&optimizer] = {.after_unscaling = nullptr, .stepped = true};
  return StepResult(verdict);
}

void GradScaler::update() {
  TORCH_CHECK(impl_->scaling.pending, "ampguard: update() with no step() since the last one.", kOrder);
  impl_->scaling.scale = impl_->scaling.pending;
  abandon();
}

void GradScaler::abandon() {
  impl_->scaling.pending = nullptr;
  impl_->turns.clear();
  *impl_->awaiting_step = 0;
}

double GradScaler::get_scale() const { return state().scale; }

GradScalerState GradScaler::state() const {
  const kernels::ScaleState& state = impl_->scaling.scale->read().next;
  return {.scale = state.scale,
          .clean_streak = state.clean_streak,
          .overflow_streak = state.overflow_streak,
          .floor_streak = state.floor_streak};
}

void GradScaler::load_state(const GradScalerState& state) {
  TORCH_CHECK(!impl_->scaling.pending, "ampguard: load_state() in the middle of an iteration; call update() first");
  const kernels::ScalePolicy& policy = impl_->scaling.policy;
  const auto scale = static_cast<float>(state.scale);
  AMPGUARD_CHECK_OPTION(scale >= policy.min_scale && scale <= policy.max_scale, "the loaded scale", state.scale,
                        c10::str("between ", policy.min_scale, " and ", policy.max_scale));
  internal::check_at_least("clean_streak", state.clean_streak, 0);
  internal::check_at_least("overflow_streak", state.overflow_streak, 0);
  internal::check_at_least("floor_streak", state.floor_streak, 0);
  impl_->scaling.scale = std::make_shared<const internal::VerdictCell>(
      impl_->scaling.device, kernels::ScaleState{.scale = scale,
                                                 .clean_streak = state.clean_streak,
                                                 .overflow_streak = state.overflow_streak,
                                                 .floor_streak = state.floor_streak});
}

std::shared_ptr<internal::Stepper> internal::stepper_of(const GradScaler& scaler, torch::optim::Optimizer& optimizer) {
  return stepper_for(optimizer, scaler.impl_->supplies);
}

const GradScalerOptions& GradScaler::options() const { return impl_->options; }

}  // namespace ampguard
