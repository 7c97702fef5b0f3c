#include "ampguard/internal/window.h"

#include <c10/core/GradMode.h>

#include "ampguard/internal/precision.h"

namespace ampguard::internal {

void Window::absorb(const Tensors& parameters, int64_t count) {
  const at::NoGradGuard no_grad;
  sums.resize(parameters.size());
  for (size_t index = 0; index < parameters.size(); ++index) {
    const at::Tensor gradient = std::exchange(parameters[index].mutable_grad(), at::Tensor());
    at::Tensor& sum = sums[index];
    if (!gradient.defined()) continue;
    if (!sum.defined()) {
      sum = widened(gradient) * count;
    } else if (gradient.is_sparse()) {
      sum.add_(widened(gradient), count);
    } else {
      if (sum.is_sparse()) sum = sum.to_dense();
      sum.add_(gradient, count);
    }
  }
  total_count += count;
}

void Window::hand_over(const Tensors& parameters) const {
  for (size_t index = 0; index < sums.size(); ++index) {
    if (sums[index].defined()) parameters.at(index).mutable_grad() = sums[index];
  }
}

void clear_gradients(const Tensors& parameters) {
  for (const at::Tensor& parameter : parameters) parameter.mutable_grad().reset();
}

}  // namespace ampguard::internal
