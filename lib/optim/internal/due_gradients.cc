#include "ampguard/optim/internal/due_gradients.h"

#include <c10/core/GradMode.h>

#include "ampguard/base/internal/look_ahead.h"
#include "ampguard/base/internal/on_exit.h"
#include "ampguard/base/internal/precision.h"
#include "ampguard/optim/internal/stock_optimizer.h"
#include "ampguard/weights/internal/directory.h"

namespace ampguard::internal {

void multiply_gradient(at::Tensor& gradient, Bulk& bulk) {
  if (gradient.is_sparse()) {
    refuse_capture(gradient.device(), "a sparse gradient", "Its number of rows changes from step to step.");
    // Repeated rows are summed here, so that an overflow in their sum is there to be found.
    gradient = widened(gradient).coalesce().clone();
    bulk.multiply(unmerged_values(gradient));
  } else if (is_narrow(gradient.scalar_type()) || !gradient.is_non_overlapping_and_dense()) {
    gradient = bulk.product(gradient);
  } else {
    bulk.multiply(gradient);
  }
}

DueGradients::DueGradients(torch::optim::Optimizer& optimizer, bool allows_unscaled_fp16)
    : stepper_(stepper_for(optimizer)), parameters_(stepper_->listed_parameters()), due_(parameters_.size()) {
  const Names names = stepper_->names();
  check_not_swapped(parameters_, *names, "step");
  for (size_t index = 0; index < parameters_.size(); ++index) {
    look_ahead(parameters_[index], parameters_);
    const at::Tensor& gradient = parameters_[index].grad();
    if (!gradient.defined()) continue;
    std::shared_ptr<GradientState> state = stepper_->gradient_state(index, parameters_[index]);
    if (state->is_due(gradient, stepper_->number(), (*names)[index], allows_unscaled_fp16)) {
      due_[index] = std::move(state);
    } else {
      to_put_back_.emplace_back(index, gradient);
    }
  }
  for (const auto& [index, spent] : to_put_back_) parameters_[index].mutable_grad().reset();
}

DueGradients::~DueGradients() {
  for (auto& [index, gradient] : to_put_back_) parameters_[index].mutable_grad() = std::move(gradient);
}

std::shared_ptr<LossScale> DueGradients::scale() const {
  for (const std::shared_ptr<GradientState>& state : due_) {
    if (std::shared_ptr<LossScale> scale = state ? state->scale() : nullptr) return scale;
  }
  return nullptr;
}

void DueGradients::divide_by(double count, const LossScale& scale) {
  for (size_t index = 0; index < due_.size(); ++index) {
    if (!due_[index]) continue;
    TORCH_CHECK(parameters_[index].grad().device() == scale.device(), "ampguard: the scaler is on ", scale.device(),
                ", but a gradient is on ", parameters_[index].grad().device());
    TORCH_CHECK(due_[index]->count() == 1 || due_[index]->count() == count,
                "ampguard: a gradient has already been unscaled with a count of ", due_[index]->count(),
                ", and now the count is ", count);
  }
  if (count == 1) return;
  const at::NoGradGuard no_grad;
  Bulk bulk(1 / count);
  // After an error too, for the gradients that are by then recorded as divided.
  const OnExit launch([&] { bulk.launch(); });
  for (size_t index = 0; index < due_.size(); ++index) {
    if (!due_[index] || due_[index]->count() == count) continue;
    at::Tensor& gradient = parameters_[index].mutable_grad();
    due_[index]->refuse_widening_if_pinned(gradient);
    multiply_gradient(gradient, bulk);
    due_[index]->note_count(gradient, count, scale.iteration());
  }
}

Scaling DueGradients::in_true_units(Scaling scaling) const {
  scaling.already_unscaled = true;
  scaling.overflows.resize(due_.size());
  for (size_t index = 0; index < due_.size(); ++index) {
    if (!due_[index]) continue;
    const NotedOverflows& noted = due_[index]->overflows();
    if (noted.count > 0 && noted.bytes.device() == scaling.device) scaling.overflows[index] = noted;
  }
  return scaling;
}

SharedVerdict DueGradients::judge(Transaction& transaction, const Scaling& scaling) const {
  return judge_gradients(parameters_, stepper_->names(), transaction, in_true_units(scaling));
}

SharedVerdict DueGradients::step(const Scaling& scaling) {
  stepper_->rates().follow_groups(stepper_->optimizer());
  // A torch::optim optimizer is given widened and clipped gradients in their place.
  Tensors given;
  for (size_t index = 0; index < due_.size() && !stepper_->is_fused(); ++index)
    given.push_back(parameters_[index].grad());
  SharedVerdict verdict;
  {
    const OnExit put_back([&] {
      for (size_t index = 0; index < given.size(); ++index) parameters_[index].mutable_grad() = given[index];
    });
    verdict = stepper_->step(in_true_units(scaling));
  }
  for (size_t index = 0; index < due_.size(); ++index) {
    if (due_[index]) due_[index]->spend(parameters_[index].grad(), stepper_->number());
  }
  return verdict;
}

}  // namespace ampguard::internal
