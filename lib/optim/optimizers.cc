#include "ampguard/optim/optimizers.h"

#include <c10/core/GradMode.h>
#include <torch/serialize/archive.h>

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/deferred.h"
#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/optim/internal/fused_optimizer.h"
#include "ampguard/optim/internal/group_settings.h"

namespace ampguard {
namespace {

using internal::GroupSettings;
using internal::ParameterState;

constexpr const char* kArchiveKey = "ampguard_optimizer";
// LibTorch does not check the checksums of its own archives.
constexpr const char* kChecksumKey = "ampguard_checksum";

int64_t checksum_of(const NamedTensors& state) {
  uint64_t crc = 0;
  for (const auto& item : state) {
    const at::Tensor bytes = item->cpu().contiguous();
    crc = internal::crc64(internal::crc64(crc, item.key().data(), item.key().size()), bytes.const_data_ptr(),
                          bytes.nbytes());
  }
  return static_cast<int64_t>(crc >> 1);
}

}  // namespace

NamedTensors internal::with_positional_names(const Tensors& parameters, size_t group) {
  NamedTensors named;
  for (const at::Tensor& parameter : parameters) named.insert(positional_name(group, named.size()), parameter);
  return named;
}

Optimizer::Optimizer(const ParameterGroups& groups, std::unique_ptr<torch::optim::OptimizerOptions> defaults,
                     std::optional<double> max_grad_norm, std::optional<double> max_grad_value)
    : torch::optim::Optimizer(std::vector<torch::optim::OptimizerParamGroup>(), std::move(defaults)),
      fused_(std::make_unique<internal::FusedOptimizer>(*this)) {
  fused_->set_clipping({.max_norm = max_grad_norm, .max_value = max_grad_value});
  TORCH_CHECK_VALUE(!groups.empty(),
                    "ampguard: an optimizer needs at least one parameter group, and the list is empty");
  for (const ParameterGroup& group : groups) {
    const GroupSettings settings = GroupSettings::of(*this, this->defaults()).overridden(group.options);
    fused_->add_group(group.parameters, settings.with_lr_factor(group.lr_factor), "");
  }
}

Optimizer::Optimizer(const std::vector<Optimizer*>& members)
    : torch::optim::Optimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                              members.at(members.size() - 1)->defaults().clone()),
      fused_(std::make_unique<internal::FusedOptimizer>(*this)) {
  fused_->take_over(members);
}

Optimizer::~Optimizer() = default;

void Optimizer::add_group(const NamedTensors& parameters, const GroupOptions& options, const std::string& prefix) {
  fused_->add_group(parameters, GroupSettings::of(*this, defaults()).overridden(options), prefix);
}

void Optimizer::add_param_group(const torch::optim::OptimizerParamGroup& group) {
  fused_->refuse_while_in_graphs("a change of the parameter groups");
  std::unordered_set<const void*> taken;
  for (const at::Tensor& parameter : internal::parameters_of(*this)) taken.insert(internal::identity_of(parameter));
  for (size_t index = 0; index < group.params().size(); ++index) {
    TORCH_CHECK_VALUE(!taken.contains(internal::identity_of(group.params()[index])), "ampguard: parameter '",
                      internal::positional_name(param_groups().size(), index),
                      "' is already in a group; take it out of that one first");
  }
  // Newer LibTorch would replace options of another class with the defaults, so those are refused or put back here.
  const GroupSettings given = GroupSettings::of(*this, group.has_options() ? group.options() : defaults());
  const bool is_ours =
      group.has_options() && dynamic_cast<const internal::ExtraGroupOptions*>(&group.options()) != nullptr;
  // LibTorch refuses a parameter that has state, but here the state follows a parameter from one group to another.
  auto entries = std::exchange(state(), {});
  const internal::ScopeGuard put_back([&] { state() = std::move(entries); });
  torch::optim::Optimizer::add_param_group(group);
  if (is_ours) param_groups().back().set_options(given.to_stock());
}

void Optimizer::set_group_options(size_t group, const GroupOptions& options) {
  AMPGUARD_CHECK_OPTION(group < param_groups().size(), "group", group, c10::str("below ", param_groups().size()));
  fused_->set_group_settings(group, fused_->settings_of(group).overridden(options));
}

void Optimizer::set_max_grad_norm(std::optional<double> threshold) {
  fused_->set_clipping({.max_norm = threshold, .max_value = fused_->clipping().max_value});
}

void Optimizer::set_max_grad_value(std::optional<double> threshold) {
  fused_->set_clipping({.max_norm = fused_->clipping().max_norm, .max_value = threshold});
}

at::Tensor Optimizer::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_grad(true);
    loss = closure();
  }
  fused_->step_by_itself();
  return loss;
}

StepResult Optimizer::last_step() const {
  TORCH_CHECK(fused_->last_decision(), "ampguard: last_step() before any step");
  return StepResult(fused_->last_decision());
}

NamedTensors Optimizer::master_weights() const { return fused_->gather(fused_->local_weights()); }
NamedTensors Optimizer::master_weights(ModuleRef model) const {
  return fused_->gather_weights(*model, fused_->local_weights());
}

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

void Optimizer::enable_ema(double decay) {
  fused_->change_settings({.clipping = fused_->clipping(), .ema_decay = decay});
}

NamedTensors Optimizer::ema_weights() const { return fused_->gather(fused_->local_ema()); }
NamedTensors Optimizer::ema_weights(ModuleRef model) const {
  return fused_->gather_weights(*model, fused_->local_ema());
}

NamedTensors Optimizer::state_dict() const {
  NamedTensors state = fused_->borrowed_state();
  for (auto& item : state) {
    *item = internal::fetched(*item).to(at::device(at::kCPU), /*non_blocking=*/false, /*copy=*/true,
                                        at::MemoryFormat::Contiguous);
  }
  return state;
}

void Optimizer::load_state_dict(const NamedTensors& state) {
  const internal::StateReader reader(state, "ampguard: the optimizer's saved state");
  const internal::Part::Restore restore = fused_->check_state(reader);
  reader.check_all_used();
  restore();
}

void Optimizer::save(torch::serialize::OutputArchive& archive) const {
  c10::Dict<std::string, at::Tensor> saved;
  const NamedTensors state = state_dict();
  for (const auto& item : state) saved.insert(item.key(), item.value());
  archive.write(kArchiveKey, c10::IValue(saved));
  archive.write(kChecksumKey, c10::IValue(checksum_of(state)));
}

void Optimizer::load(torch::serialize::InputArchive& archive) {
  c10::IValue saved;
  TORCH_CHECK_VALUE(archive.try_read(kArchiveKey, saved) && saved.isGenericDict(),
                    "ampguard: this archive was not saved from an ampguard optimizer");
  NamedTensors state;
  for (const auto& item : saved.toGenericDict()) state.insert(item.key().toStringRef(), item.value().toTensor());
  c10::IValue checksum;
  TORCH_CHECK_VALUE(!archive.try_read(kChecksumKey, checksum) || checksum == c10::IValue(checksum_of(state)),
                    "ampguard: this optimizer's archive is corrupt: its checksum does not match");
  load_state_dict(state);
}

}  // namespace ampguard
