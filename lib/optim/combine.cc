#include "ampguard/optim/combine.h"

#include <c10/core/GradMode.h>
#include <torch/optim.h>
#include <torch/serialize/archive.h>

#include "ampguard/optim/internal/stock_combination.h"

namespace ampguard {
namespace {

constexpr const char* kCombinationKey = "ampguard_combination";

template <class... Options>
bool are_both_one_of(const torch::optim::OptimizerOptions& one, const torch::optim::OptimizerOptions& other) {
  return ((dynamic_cast<const Options*>(&one) != nullptr && dynamic_cast<const Options*>(&other) != nullptr) || ...);
}

}  // namespace

CombinedStockOptimizer::CombinedStockOptimizer(const std::vector<Given>& members)
    : torch::optim::Optimizer(std::vector<torch::optim::OptimizerParamGroup>(), nullptr),
      adapter_(std::make_shared<internal::CombinedAdapter>(*this, members)) {}

void CombinedStockOptimizer::add_param_group(const torch::optim::OptimizerParamGroup& group) {
  namespace optim = torch::optim;
  optim::Optimizer::add_param_group(group);
  // LibTorch merges a group's options with defaults of the same class of its own, and drops any others in silence.
  if (group.has_options() &&
      !are_both_one_of<optim::SGDOptions, optim::AdamOptions, optim::AdamWOptions, optim::AdagradOptions,
                       optim::RMSpropOptions>(group.options(), defaults()))
    param_groups().back().set_options(group.options().clone());
}

void CombinedStockOptimizer::set_max_grad_norm(std::optional<double> threshold) {
  const auto adapter = internal::CombinedAdapter::behind(*this);
  adapter->set_clipping({.max_norm = threshold, .max_value = adapter->clipping().max_value});
}

void CombinedStockOptimizer::set_max_grad_value(std::optional<double> threshold) {
  const auto adapter = internal::CombinedAdapter::behind(*this);
  adapter->set_clipping({.max_norm = adapter->clipping().max_norm, .max_value = threshold});
}

at::Tensor CombinedStockOptimizer::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_grad(true);
    loss = closure();
  }
  internal::CombinedAdapter::behind(*this)->step_by_itself();
  return loss;
}

StepResult CombinedStockOptimizer::last_step() const {
  const auto adapter = internal::CombinedAdapter::behind(*this);
  TORCH_CHECK(adapter->last_decision(), "ampguard: last_step() before any step");
  return StepResult(adapter->last_decision());
}

void CombinedStockOptimizer::save(torch::serialize::OutputArchive& archive) const {
  c10::Dict<std::string, at::Tensor> saved;
  for (const auto& item : internal::CombinedAdapter::behind(*this)->borrowed_state())
    saved.insert(item.key(), internal::fetched(*item).detach().cpu());
  archive.write(kCombinationKey, c10::IValue(saved));
}

void CombinedStockOptimizer::load(torch::serialize::InputArchive& archive) {
  c10::IValue saved;
  TORCH_CHECK_VALUE(archive.try_read(kCombinationKey, saved) && saved.isGenericDict(),
                    "ampguard: this archive was not saved from such a combination of optimizers");
  NamedTensors state;
  for (const auto& item : saved.toGenericDict()) state.insert(item.key().toStringRef(), item.value().toTensor().cpu());
  const internal::StateReader reader(state, "ampguard: the combination's saved state");
  const internal::Part::Restore restore = internal::CombinedAdapter::behind(*this)->check_state(reader);
  reader.check_all_used();

  internal::LoadContext& context = reader.context();
  internal::ScopeGuard on_error([&] {
    for (; !context.undo.empty(); context.undo.pop_back()) context.undo.back()();
  });
  for (const internal::LoadContext::Attempt& attempt : context.attempts) {
    context.undo.push_back(attempt.prepare_undo());
    attempt.run();
  }
  on_error.release();
  restore();
  for (const internal::LoadContext::Action& action : context.last) action();
}

}  // namespace ampguard
