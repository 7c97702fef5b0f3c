#include "ampguard/optim/internal/gradient_sums.h"

#include <c10/core/GradMode.h>

#include "ampguard/core/internal/multi_tensor.h"

namespace ampguard::internal {

void GradientSums::take_gradients(const Tensors& parameters, double count) {
  const at::NoGradGuard no_grad;
  Tensors next = sums;  // apart, because its new tensors hold no values until the launch
  next.resize(std::max(next.size(), parameters.size()));
  MultiTensorApply multi_apply(count);
  for (size_t index = 0; index < parameters.size(); ++index) {
    const at::Tensor gradient = std::exchange(parameters[index].mutable_grad(), at::Tensor());
    at::Tensor& sum = next[index];
    if (!gradient.defined()) continue;
    if (!sum.defined()) {
      sum = multi_apply.product(gradient);
    } else if (sum.is_sparse() && gradient.is_sparse()) {
      sum = rooms[index].appended(sum, multi_apply.product(gradient));
    } else {
      sum = multi_apply.add(sum.is_sparse() ? sum.to_dense() : sum, gradient);
    }
  }
  multi_apply.launch();
  sums = std::move(next);
  total_count += count;
}

void GradientSums::add(const Tensors& more) {
  Tensors next = sums;
  next.resize(std::max(next.size(), more.size()));
  MultiTensorApply multi_apply;
  for (size_t index = 0; index < more.size(); ++index) {
    if (more[index].defined())
      next[index] = next[index].defined() ? multi_apply.add(next[index], more[index]) : more[index];
  }
  multi_apply.launch();
  sums = std::move(next);
}

void GradientSums::assign_to(const Tensors& parameters) const {
  for (size_t index = 0; index < sums.size(); ++index) {
    if (sums[index].defined()) parameters.at(index).mutable_grad() = sums[index];
  }
}

}  // namespace ampguard::internal
