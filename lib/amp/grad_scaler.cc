#include "ampguard/amp/grad_scaler.h"

#include <ATen/TensorOperators.h>
#include <torch/optim/optimizer.h>

#include <atomic>
#include <unordered_map>

#include "ampguard/amp/internal/anomaly_mode.h"
#include "ampguard/amp/internal/gradient_ledger.h"
#include "ampguard/amp/internal/loop_watch.h"
#include "ampguard/amp/internal/scaler_access.h"
#include "ampguard/base/internal/capture.h"
#include "ampguard/base/internal/checks.h"
#include "ampguard/base/internal/device.h"
#include "ampguard/base/internal/precision.h"
#include "ampguard/step/internal/unscaled_pass.h"
#include "kernels/decision.h"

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

kernels::ScaleState for_kernels(const GradScalerState& state) {
  return {.scale = static_cast<float>(state.scale),
          .clean_streak = state.clean_streak,
          .overflow_streak = state.overflow_streak,
          .floor_streak = state.floor_streak};
}

GradScalerState from_kernels(const kernels::ScaleState& state) {
  return {.scale = state.scale,
          .clean_streak = state.clean_streak,
          .overflow_streak = state.overflow_streak,
          .floor_streak = state.floor_streak};
}

}  // namespace

struct GradScaler::Impl {
  // One optimizer's part in the current iteration.
  struct Turn {
    internal::SharedVerdict after_unscaling;
    bool stepped = false;
  };
  // Shared with hooks, which run on autograd's threads and may outlive the scaler.
  struct Shared {
    std::atomic<int> awaiting_step = 0;    // optimizers between unscale() and step()
    std::atomic<bool> is_watching = true;  // replays of a CUDA graph would go unseen
    internal::GradientLedger ledger;
    internal::LoopWatch watch;
  };

  bool scales() const { return options.enabled && (options.dynamic || options.init_scale != 1); }

  uint64_t follow_capture() {
    const uint64_t capture = internal::capture_on(scaling.device);
    if (capture == 0 || scaling.scale->is_of_graphs()) return capture;
    const internal::SharedVerdict before = scaling.scale;
    scaling.hold_scale_for_graphs();
    shared->is_watching = false;
    shared->ledger.hold_for_graphs(before, scaling.scale);
    return capture;
  }

  // The host's part of an iteration does not run again in a replay, so a graph needs all of it or none.
  void check_same_capture() {
    const uint64_t capture = follow_capture();
    if (!scaling.pending) iterations_capture = capture;
    TORCH_CHECK(
        capture == iterations_capture,
        "ampguard: an iteration's unscale(), step() and update() must be captured in one CUDA graph, or none of "
        "them. abandon() forgets the iteration.");
  }

  void move_scale_to(const internal::SharedVerdict& next) {
    if (scaling.scale && scaling.scale->is_of_graphs()) shared->ledger.carry_over(scaling.scale, next);
    scaling.move_scale_to(next);
  }

  void end_iteration() {
    scaling.scale->is_of_graphs() ? shared->ledger.end_iteration_with_graphs() : shared->ledger.end_iteration();
  }

  bool watches() const { return !trusts_gradients && shared->is_watching; }

  Turn turn_of(const torch::optim::Optimizer& optimizer) const {
    const auto found = turns.find(&optimizer);
    return found != turns.end() ? found->second : Turn{};
  }

  // Leaves the gradients as they are if `lazily` and the step can divide them all by one number.
  internal::Scaling unscale(const torch::optim::Optimizer& optimizer, double count, bool lazily) {
    internal::Scaling result = scaling;
    result.divisor = count;
    const internal::GradientLedger::Survey found = shared->ledger.survey(optimizer, scaling.scale);
    if (watches()) shared->watch.before_unscaling(found, scales());
    if (lazily && found.all_carry_the_scale) return result;
    shared->ledger.unscale(optimizer, result);
    return once_unscaled(nullptr);
  }

  internal::Scaling once_unscaled(const internal::SharedVerdict& earlier) const {
    internal::Scaling result = scaling;
    result.earlier = earlier;
    result.already_unscaled = true;
    return result;
  }

  GradScalerOptions options;
  internal::Scaling scaling;
  std::unordered_map<const torch::optim::Optimizer*, Turn> turns;
  internal::StockSupplies supplies;
  std::shared_ptr<Shared> shared = std::make_shared<Shared>();
  std::atomic<int64_t> calls_of_scale = 0;
  uint64_t iterations_capture = 0;
  bool trusts_gradients = false;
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
  ++impl_->calls_of_scale;
  internal::fp16_pass_had_no_scaler() = false;
  impl_->follow_capture();
  at::Tensor scaled = internal::widened(loss) * impl_->scaling.scale->next_scale().to(loss.device());
  if (!scaled.requires_grad() || impl_->trusts_gradients) return scaled;
  const bool tried = impl_->scales() && internal::libtorch_checks_for_nan();
  if (tried) {
    internal::refuse_capture(impl_->scaling.device, "anomaly mode's check for NaN", "Turn it off for the capture.");
    internal::try_backward_unscaled(loss);
  }
  scaled.register_hook([shared = impl_->shared, scale = impl_->scaling.scale, loss, tried](const at::Tensor&) {
    TORCH_CHECK(shared->awaiting_step == 0,
                "ampguard: backward() after unscale() would add scaled gradients to unscaled ones.", kOrder);
    if (tried) internal::quieten_this_backward_pass();
    const std::vector<internal::GraphNode> graph = internal::graph_behind({loss});
    Tensors leaves = loss.is_leaf() ? Tensors{loss} : internal::leaves_of(graph);
    shared->ledger.before_backward(leaves, scale);
    if (!shared->is_watching) return;
    shared->watch.before_backward(loss, graph);
    internal::at_end_of_backward([shared, leaves = std::move(leaves)] { shared->watch.after_backward(leaves); });
  });
  return scaled;
}

void GradScaler::unscale(torch::optim::Optimizer& optimizer, double count) {
  internal::check_positive("count", count);
  impl_->check_same_capture();
  const Impl::Turn turn = impl_->turn_of(optimizer);
  TORCH_CHECK(!turn.stepped, "ampguard: unscale() after step() on the same optimizer.", kOrder);
  TORCH_CHECK(!turn.after_unscaling, "ampguard: unscale() twice on the same optimizer.", kOrder);

  const auto stepper = internal::stepper_for(optimizer, impl_->supplies);
  const internal::Scaling unscaled = impl_->unscale(optimizer, count, /*lazily=*/false);
  impl_->scaling.pending = internal::judge_gradients(internal::parameters_of(optimizer), stepper->names(),
                                                     impl_->supplies.inspection, unscaled);
  impl_->turns[&optimizer] = {.after_unscaling = impl_->scaling.pending};
  ++impl_->shared->awaiting_step;
}

StepResult GradScaler::step(torch::optim::Optimizer& optimizer, double count) {
  internal::check_positive("count", count);
  impl_->check_same_capture();
  const Impl::Turn turn = impl_->turn_of(optimizer);
  TORCH_CHECK(!turn.stepped, "ampguard: step() twice on the same optimizer.", kOrder);
  TORCH_CHECK(count == 1 || !turn.after_unscaling,
              "ampguard: after unscale(), the count goes to unscale(), not step()");

  const auto stepper = internal::stepper_for(optimizer, impl_->supplies);
  if (!stepper->is_fused()) {
    internal::refuse_capture(impl_->scaling.device, "the step of a torch::optim optimizer",
                             "The host decides whether to call it. Use ampguard's SGD, Adam or AdamW.");
  }
  impl_->scaling.pending = stepper->step(turn.after_unscaling ? impl_->once_unscaled(turn.after_unscaling)
                                                              : impl_->unscale(optimizer, count, stepper->is_fused()));
  impl_->shared->ledger.after_step(optimizer);
  if (turn.after_unscaling) --impl_->shared->awaiting_step;
  impl_->turns[&optimizer] = {.after_unscaling = nullptr, .stepped = true};
  return StepResult(impl_->scaling.pending);
}

void GradScaler::update() {
  TORCH_CHECK(impl_->scaling.pending, "ampguard: update() with no step() since the last one.", kOrder);
  impl_->check_same_capture();
  impl_->move_scale_to(impl_->scaling.pending);
  abandon();
  if (impl_->watches()) impl_->shared->watch.after_update(impl_->scaling);
}

void GradScaler::abandon() {
  internal::fp16_pass_had_no_scaler() = false;
  impl_->scaling.pending = nullptr;
  impl_->scaling.only_if_finite.reset();
  impl_->turns.clear();
  impl_->shared->awaiting_step = 0;
  if (impl_->trusts_gradients) impl_->shared->ledger.clear();
  impl_->end_iteration();
}

double GradScaler::get_scale() const { return state().scale; }

GradScalerState GradScaler::state() const {
  internal::refuse_capture(impl_->scaling.device, "reading the scale", "Read it after a replay.");
  return from_kernels(impl_->scaling.scale->read().next);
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
  impl_->move_scale_to(std::make_shared<const internal::VerdictCell>(impl_->scaling.device,
                                                                     kernels::Verdict{.next = for_kernels(state)}));
  impl_->end_iteration();
}

const GradScalerOptions& GradScaler::options() const { return impl_->options; }

namespace internal {

StockSupplies& ScalerAccess::supplies(const GradScaler& scaler) { return scaler.impl_->supplies; }
void ScalerAccess::trust_gradients(GradScaler& scaler) { scaler.impl_->trusts_gradients = true; }
int64_t ScalerAccess::calls_of_scale(const GradScaler& scaler) { return scaler.impl_->calls_of_scale; }
bool ScalerAccess::can_back_off(const GradScaler& scaler) {
  return scaler.get_scale() > scaler.impl_->scaling.policy.min_scale;
}

bool ScalerAccess::is_inside_an_iteration(const GradScaler& scaler) { return scaler.impl_->scaling.pending != nullptr; }
at::Device ScalerAccess::device(const GradScaler& scaler) { return scaler.impl_->scaling.device; }

StepResult ScalerAccess::step_unscaled(GradScaler& scaler, torch::optim::Optimizer& optimizer) {
  GradScaler::Impl& impl = *scaler.impl_;
  impl.scaling.pending = stepper_for(optimizer, impl.supplies)->step(impl.once_unscaled(nullptr));
  return StepResult(impl.scaling.pending);
}

void ScalerAccess::step_only_if_finite(GradScaler& scaler, const at::Tensor& witness) {
  scaler.impl_->scaling.only_if_finite = witness;
}

void ScalerAccess::back_off_from(GradScaler& scaler, const GradScalerState& state) {
  scaler.load_state(
      from_kernels(kernels::next_scale(for_kernels(state), scaler.impl_->scaling.policy, /*overflowed=*/true)));
}

}  // namespace internal
}  // namespace ampguard
