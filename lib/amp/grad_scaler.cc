#include "ampguard/amp/grad_scaler.h"

#include <unordered_map>

#include "ampguard/amp/internal/scaled_backward.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/optim/internal/unspent_gradients.h"

namespace ampguard {
namespace {

constexpr const char* kOrder =
    " The order is: scale(loss).backward() for every loss; then for each optimizer unscale() at most once and "
    "step() once; then update() once.";

}  // namespace

struct GradScaler::Impl {
  // One optimizer's part in the current iteration.
  struct Turn {
    internal::SharedDecision after_unscaling;
    bool stepped = false;
  };

  Turn turn_of(const torch::optim::Optimizer& optimizer) const {
    const auto found = turns.find(&optimizer);
    return found != turns.end() ? found->second : Turn{};
  }

  void set_turn(const torch::optim::Optimizer& optimizer, const Turn& turn) {
    turns[&optimizer] = turn;
    *awaits_step = std::ranges::any_of(turns, [](const auto& each) { return !each.second.stepped; });
  }

  std::shared_ptr<internal::LossScale> scale;
  std::shared_ptr<internal::ScaledBackward> backward = nullptr;  // null in a view
  std::unordered_map<const torch::optim::Optimizer*, Turn> turns = {};
  // Hooks read it, which run on autograd's threads and may outlive the scaler.
  std::shared_ptr<std::atomic<bool>> awaits_step = std::make_shared<std::atomic<bool>>(false);
  internal::Transaction inspection = {};
};

GradScaler::GradScaler(std::shared_ptr<internal::LossScale> scale)
    : impl_(std::make_unique<Impl>(Impl{.scale = std::move(scale)})) {}

GradScaler::GradScaler(at::Device device, const GradScalerOptions& options)
    : GradScaler(std::make_shared<internal::LossScale>(device, options)) {
  impl_->backward = std::make_shared<internal::ScaledBackward>(impl_->scale, [awaits_step = impl_->awaits_step] {
    TORCH_CHECK(!*awaits_step, "ampguard: backward() after unscale() would add to gradients that are final.", kOrder);
  });
}

GradScaler::~GradScaler() = default;
GradScaler::GradScaler(GradScaler&&) noexcept = default;
GradScaler& GradScaler::operator=(GradScaler&&) noexcept = default;

at::Tensor GradScaler::scale(const at::Tensor& loss) const {
  return impl_->backward ? impl_->backward->scale(loss) : impl_->scale->times(loss);
}

Tensors GradScaler::unscaled(const Tensors& gradients) const {
  Tensors results;
  for (const at::Tensor& gradient : gradients) {
    results.push_back(gradient.defined()
                          ? internal::widened(gradient).div(impl_->scale->current()->next_scale().to(gradient.device()))
                          : gradient);
  }
  if (impl_->backward) impl_->backward->forget_scaled_copies();
  return results;
}

void GradScaler::unscale(torch::optim::Optimizer& optimizer, double count) {
  internal::check_positive("count", count);
  const internal::ScaleInputs& scaling = impl_->scale->step_inputs();
  const Impl::Turn turn = impl_->turn_of(optimizer);
  TORCH_CHECK(!turn.stepped, "ampguard: unscale() after step() on the same optimizer.", kOrder);
  TORCH_CHECK(!turn.after_unscaling, "ampguard: unscale() twice on the same optimizer.", kOrder);

  internal::UnspentGradients gradients(optimizer, /*allows_unscaled_fp16=*/!options().enabled);
  gradients.divide_by(count, *impl_->scale);
  const internal::SharedDecision decision = gradients.judge(impl_->inspection, scaling);
  impl_->scale->record(decision);
  impl_->set_turn(optimizer, {.after_unscaling = decision});
}

StepResult GradScaler::step(torch::optim::Optimizer& optimizer, double count) {
  internal::check_positive("count", count);
  internal::ScaleInputs scaling = impl_->scale->step_inputs();
  const Impl::Turn turn = impl_->turn_of(optimizer);
  TORCH_CHECK(!turn.stepped, "ampguard: step() twice on the same optimizer.", kOrder);
  TORCH_CHECK(count == 1 || !turn.after_unscaling,
              "ampguard: after unscale(), the count goes to unscale(), not step()");

  internal::UnspentGradients gradients(optimizer, /*allows_unscaled_fp16=*/!options().enabled);
  TORCH_CHECK(
      !impl_->backward || !impl_->backward->has_scaled_a_constant() || gradients.are_all_absent() || gradients.scale(),
      "ampguard: scale() was given a tensor with no graph, and none of these gradients came from a loss that it "
      "scaled. A gradient that is made from such a tensor still carries the loss scale. Scale only the loss, and "
      "set gradients in true units.");
  if (!turn.after_unscaling) gradients.divide_by(count, *impl_->scale);
  scaling.earlier = turn.after_unscaling;
  const internal::SharedDecision decision = gradients.step(scaling);
  impl_->scale->record(decision);
  impl_->set_turn(optimizer, {.after_unscaling = nullptr, .stepped = true});
  return StepResult(decision);
}

void GradScaler::update() {
  internal::LossScale& scale = *impl_->scale;
  TORCH_CHECK(scale.is_inside_an_iteration() || scale.has_updated_itself(),
              "ampguard: update() with no step() since the last one.", kOrder);
  scale.update();
  abandon();
  scale.throw_if_stalled();
}

void GradScaler::abandon() {
  impl_->scale->abandon();
  impl_->turns.clear();
  *impl_->awaits_step = false;
}

double GradScaler::get_scale() const { return state().scale; }
GradScalerState GradScaler::state() const { return impl_->scale->state(); }
void GradScaler::load_state(const GradScalerState& state) { impl_->scale->load_state(state); }
const GradScalerOptions& GradScaler::options() const { return impl_->scale->options(); }

internal::LossScale& internal::loss_scale_of(const GradScaler& scaler) { return *scaler.impl_->scale; }

}  // namespace ampguard
