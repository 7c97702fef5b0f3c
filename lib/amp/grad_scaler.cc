#include "ampguard/amp/grad_scaler.h"

#include <unordered_map>

#include "ampguard/amp/internal/scaled_backward.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/core/internal/replay_mode.h"
#include "ampguard/optim/internal/unspent_gradients.h"

namespace ampguard {
namespace {

constexpr const char* kOrder =
    " The order is: scale(loss).backward() for every loss; then for each optimizer unscale() at most once and "
    "step() once; then update() once.";

}  // namespace

struct GradScaler::Impl {
  // A Stage says how far one optimizer has come in the current iteration.
  struct Stage {
    internal::SharedDecision after_unscaling;
    bool stepped = false;
  };

  Stage stage_of(const torch::optim::Optimizer& optimizer) const {
    const auto found = stages.find(&optimizer);
    return found != stages.end() ? found->second : Stage{};
  }

  void set_stage(const torch::optim::Optimizer& optimizer, const Stage& stage) {
    stages[&optimizer] = stage;
    *awaits_step = std::ranges::any_of(stages, [](const auto& each) { return !each.second.stepped; });
  }

  std::shared_ptr<internal::LossScale> scale;
  std::shared_ptr<internal::ScaledBackward> backward = nullptr;  // A view of a Trainer's scale has none.
  std::unordered_map<const torch::optim::Optimizer*, Stage> stages = {};
  // Hooks read this flag, and they run on autograd's threads and may outlive the scaler.
  std::shared_ptr<std::atomic<bool>> awaits_step = std::make_shared<std::atomic<bool>>(false);
  internal::Transaction gradient_check = {};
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
  if (const internal::ReplayMode* replay = internal::ReplayMode::current(); replay != nullptr && loss.defined()) {
    replay->has_used_the_scale = true;
    return internal::widened(loss).mul(replay->loss_scale);
  }
  return impl_->backward ? impl_->backward->scale(loss) : impl_->scale->times(loss);
}

Tensors GradScaler::unscaled(const Tensors& gradients) const {
  const internal::ReplayMode* replay = internal::ReplayMode::current();
  Tensors results = gradients;
  for (at::Tensor& gradient : results) {
    if (!gradient.defined()) continue;
    const at::Tensor wide = internal::widened(gradient);
    gradient = replay != nullptr ? wide.div(replay->loss_scale)
                                 : wide.div(impl_->scale->current()->next_scale().to(gradient.device()));
  }
  if (impl_->backward && replay == nullptr) impl_->backward->forget_scaled_copies();
  return results;
}

void GradScaler::unscale(torch::optim::Optimizer& optimizer, double count) {
  internal::check_positive("count", count);
  const internal::ScaleInputs& inputs = impl_->scale->step_inputs();
  const Impl::Stage stage = impl_->stage_of(optimizer);
  TORCH_CHECK(!stage.stepped, "ampguard: unscale() after step() on the same optimizer.", kOrder);
  TORCH_CHECK(!stage.after_unscaling, "ampguard: unscale() twice on the same optimizer.", kOrder);

  internal::UnspentGradients gradients(optimizer, /*allows_unscaled_fp16=*/!options().enabled);
  gradients.divide_by(count, *impl_->scale);
  const internal::SharedDecision decision = gradients.check(impl_->gradient_check, inputs);
  impl_->scale->record(decision);
  impl_->set_stage(optimizer, {.after_unscaling = decision});
}

StepResult GradScaler::step(torch::optim::Optimizer& optimizer, double count) {
  internal::check_positive("count", count);
  internal::ScaleInputs inputs = impl_->scale->step_inputs();
  const Impl::Stage stage = impl_->stage_of(optimizer);
  TORCH_CHECK(!stage.stepped, "ampguard: step() twice on the same optimizer.", kOrder);
  TORCH_CHECK(count == 1 || !stage.after_unscaling,
              "ampguard: after unscale(), the count goes to unscale(), not step()");

  internal::UnspentGradients gradients(optimizer, /*allows_unscaled_fp16=*/!options().enabled);
  TORCH_CHECK(
      !impl_->backward || !impl_->backward->has_scaled_a_constant() || gradients.are_all_absent() || gradients.scale(),
      "ampguard: scale() was given a tensor with no graph, and none of these gradients came from a loss that it "
      "scaled. A gradient that is made from such a tensor still carries the loss scale. Scale only the loss, and "
      "set gradients in true units.");
  if (!stage.after_unscaling) gradients.divide_by(count, *impl_->scale);
  inputs.earlier = stage.after_unscaling;
  const internal::SharedDecision decision = gradients.step(inputs);
  impl_->scale->record(decision);
  impl_->set_stage(optimizer, {.after_unscaling = nullptr, .stepped = true});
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
  impl_->stages.clear();
  *impl_->awaits_step = false;
}

double GradScaler::get_scale() const { return state().scale; }
GradScalerState GradScaler::state() const { return impl_->scale->state(); }
void GradScaler::load_state(const GradScalerState& state) { impl_->scale->load_state(state); }
const GradScalerOptions& GradScaler::options() const { return impl_->scale->options(); }

internal::LossScale& internal::loss_scale_of(const GradScaler& scaler) { return *scaler.impl_->scale; }

}  // namespace ampguard
