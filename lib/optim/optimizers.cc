#include "ampguard/optim/optimizers.h"

#include <c10/core/GradMode.h>
#include <torch/serialize/archive.h>

#include "ampguard/base/internal/checks.h"
#include "ampguard/optim/internal/fused_optimizer.h"
#include "ampguard/optim/internal/group_settings.h"

namespace ampguard {
namespace {

using internal::GroupSettings;
using internal::ParameterState;

constexpr const char* kArchiveKey = "ampguard_optimizer";

}  // namespace

Optimizer::Optimizer(const NamedTensors& parameters, std::unique_ptr<torch::optim::OptimizerOptions> defaults,
                     std::optional<double> max_grad_norm, std::optional<double> max_grad_value)
    : torch::optim::Optimizer(std::vector<torch::optim::OptimizerParamGroup>(), std::move(defaults)),
      fused_(std::make_unique<internal::FusedOptimizer>(
          *this, internal::FusedOptimizer::Settings{
                     .max_grad_norm = max_grad_norm, .max_grad_value = max_grad_value, .ema_decay = std::nullopt})) {
  add_group(parameters);
}

Optimizer::~Optimizer() = default;

void Optimizer::add_group(const NamedTensors& parameters, const GroupOptions& options, const std::string& prefix) {
  fused_->add_group(parameters, dynamic_cast<const GroupSettings&>(defaults()).overridden(options), prefix);
}

void Optimizer::set_group_options(size_t group, const GroupOptions& options) {
  AMPGUARD_CHECK_OPTION(group < param_groups().size(), "group", group, c10::str("below ", param_groups().size()));
  param_groups()[group].set_options(GroupSettings::of(param_groups()[group]).overridden(options).clone());
}

at::Tensor Optimizer::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_grad(true);
    loss = closure();
  }
  fused_->step_without_scaler();
  return loss;
}

StepResult Optimizer::last_step() const {
  TORCH_CHECK(fused_->last_verdict(), "ampguard: last_step() before any step");
  return StepResult(fused_->last_verdict());
}

NamedTensors Optimizer::master_weights() const { return fused_->joined(fused_->own_weights()); }

void Optimizer::load_weights(const NamedTensors& weights) {
  std::unordered_map<std::string, ParameterState*> by_name;
  for (ParameterState& parameter : fused_->parameters()) by_name[parameter.name()] = &parameter;
  for (const auto& item : weights) {
    TORCH_CHECK_VALUE(by_name.contains(item.key()), "ampguard: the optimizer has no parameter '", item.key(), "'");
    const at::Tensor& weight = by_name[item.key()]->parameter();
    TORCH_CHECK_VALUE(item->sizes() == weight.sizes(), "ampguard: parameter '", item.key(), "' is ", weight.sizes(),
                      ", but the weights for it are ", item->sizes());
  }
  for (const auto& item : weights) by_name[item.key()]->load(*item, fused_->shards());
}

void Optimizer::enable_ema(double decay) { fused_->enable_ema(decay); }

NamedTensors Optimizer::ema_weights() const {
  TORCH_CHECK(fused_->settings().ema_decay, "ampguard: ema_weights() without enable_ema()");
  NamedTensors weights = fused_->own_weights();
  for (const ParameterState& parameter : fused_->parameters()) {
    const at::Tensor& average = parameter.array(ParameterState::kAverage);
    if (average.defined()) weights[parameter.name()].copy_(average);
  }
  return fused_->joined(weights);
}

NamedTensors Optimizer::state_dict() const { return fused_->state_dict(/*keep=*/true); }

void Optimizer::load_state_dict(const NamedTensors& state) { fused_->load_state_dict(state); }

void Optimizer::save(torch::serialize::OutputArchive& archive) const {
  c10::Dict<std::string, at::Tensor> saved;
  for (const auto& item : state_dict()) saved.insert(item.key(), item.value());
  archive.write(kArchiveKey, c10::IValue(saved));
}

void Optimizer::load(torch::serialize::InputArchive& archive) {
  c10::IValue saved;
  TORCH_CHECK_VALUE(archive.try_read(kArchiveKey, saved) && saved.isGenericDict(),
                    "ampguard: this archive was not saved from an ampguard optimizer");
  NamedTensors state;
  for (const auto& item : saved.toGenericDict()) state.insert(item.key().toStringRef(), item.value().toTensor());
  load_state_dict(state);
}

}  // namespace ampguard
