#include "ampguard/optim/internal/unspent_gradients.h"

#include <c10/core/GradMode.h>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/io/internal/parameter_registry.h"

namespace ampguard::internal {

void multiply_gradient(at::Tensor& gradient, MultiTensorApply& multi_apply) {
  if (gradient.is_sparse()) {
    refuse_capture(gradient.device(), "a sparse gradient", "Its number of rows changes from step to step.");
    // Repeated rows are summed here, so that an overflow in their sum is there to be found.
    gradient = widened(gradient).coalesce().clone();
    multi_apply.multiply(unmerged_values(gradient));
  } else if (is_narrow(gradient.scalar_type()) || !gradient.is_non_overlapping_and_dense()) {
    gradient = multi_apply.product(gradient);
  } else {
    multi_apply.multiply(gradient);
  }
}

UnspentGradients::UnspentGradients(torch::optim::Optimizer& optimizer, bool allows_unscaled_fp16)
    : adapter_(steppable_adapter_of(optimizer)),
      parameters_(adapter_->step_lists().parameters),
      states_(adapter_->step_lists().states),
      put_back_([this] {
        for (auto& [index, gradient] : spent_) parameters_[index].mutable_grad() = std::move(gradient);
        parameters_.clear();
        states_.clear();
      }) {
  adapter_->fill_step_lists();
  const SharedNames names = adapter_->names();
  check_not_swapped(parameters_, *names, "step");
  for (size_t index = 0; index < parameters_.size(); ++index) {
    prefetch_ahead(parameters_[index], parameters_);
    at::Tensor& gradient = parameters_[index].mutable_grad();
    if (gradient.defined() &&
        states_[index]->is_ready_for_step(gradient, adapter_->id(), (*names)[index], allows_unscaled_fp16))
      continue;
    states_[index] = nullptr;
    if (gradient.defined()) spent_.emplace_back(index, std::exchange(gradient, {}));
  }
}

std::shared_ptr<LossScale> UnspentGradients::scale() const {
  for (const GradientState* state : states_) {
    if (std::shared_ptr<LossScale> scale = state != nullptr ? state->scale() : nullptr) return scale;
  }
  return nullptr;
}

void UnspentGradients::divide_by(double count, const LossScale& scale) {
  for (size_t index = 0; index < states_.size(); ++index) {
    if (states_[index] == nullptr) continue;
    TORCH_CHECK(parameters_[index].grad().device() == scale.device(), "ampguard: the scaler is on ", scale.device(),
                ", but a gradient is on ", parameters_[index].grad().device());
    TORCH_CHECK(states_[index]->count() == 1 || states_[index]->count() == count,
                "ampguard: a gradient has already been unscaled with a count of ", states_[index]->count(),
                ", and now the count is ", count);
  }
  if (count == 1) return;
  const at::NoGradGuard no_grad;
  MultiTensorApply multi_apply(1 / count);
  // The launch also follows an error, because some gradients are by then recorded as divided.
  const ScopeGuard launch([&] { multi_apply.launch(); });
  for (size_t index = 0; index < states_.size(); ++index) {
    if (states_[index] == nullptr || states_[index]->count() == count) continue;
    at::Tensor& gradient = parameters_[index].mutable_grad();
    states_[index]->refuse_widening_if_pinned(gradient);
    multiply_gradient(gradient, multi_apply);
    states_[index]->record_count(gradient, count, scale.iteration());
  }
}

ScaleInputs UnspentGradients::in_true_units(ScaleInputs inputs) const {
  inputs.already_unscaled = true;
  std::vector<const FoundInfBuffer*>& found_inf = adapter_->step_lists().found_inf;
  found_inf.assign(states_.size(), nullptr);
  inputs.found_inf = found_inf;
  for (size_t index = 0; index < states_.size(); ++index) {
    if (states_[index] == nullptr) continue;
    const FoundInfBuffer& buffer = states_[index]->found_inf();
    if (buffer.count > 0 && buffer.bytes.device() == inputs.device) found_inf[index] = &buffer;
  }
  return inputs;
}

SharedDecision UnspentGradients::check(Transaction& transaction, const ScaleInputs& inputs) const {
  return transaction.check(parameters_, adapter_->names(), in_true_units(inputs));
}

SharedDecision UnspentGradients::step(const ScaleInputs& inputs) {
  adapter_->rates().follow_groups(adapter_->optimizer());
  const std::shared_ptr<StepObserver> observer = adapter_->step_observer().lock();
  if (observer) or_warn([&] { observer->before_step(); });
  // StockAdapter replaces the gradients with widened and clipped ones, so the program's are put back afterwards.
  Tensors given;
  for (size_t index = 0; index < states_.size() && !adapter_->is_fused(); ++index)
    given.push_back(parameters_[index].grad());
  SharedDecision decision;
  {
    const ScopeGuard put_back([&] {
      for (size_t index = 0; index < given.size(); ++index) parameters_[index].mutable_grad() = given[index];
    });
    decision = adapter_->step(in_true_units(inputs));
  }
  for (size_t index = 0; index < states_.size(); ++index) {
    if (states_[index] != nullptr) states_[index]->spend(parameters_[index].grad(), adapter_->id());
  }
  if (observer) or_warn([&] { observer->after_step(decision); });
  return decision;
}

}  // namespace ampguard::internal
