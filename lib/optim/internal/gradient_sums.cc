#include "ampguard/optim/internal/gradient_sums.h"

#include <c10/core/GradMode.h>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/multi_tensor.h"

namespace ampguard::internal {

at::Tensor SparseBuffer::appended(const at::Tensor& sum, const at::Tensor& more) {
  // These cannot be added, and LibTorch's error says why.
  if (sum.sparse_dim() != more.sparse_dim()) return sum.add(more);
  const at::Tensor values = unmerged_values(sum);
  const int64_t before = values.size(0);
  const int64_t after = before + unmerged_values(more).size(0);
  const auto put = [&](const at::Tensor& rows, int64_t start, int64_t end) {
    indices_.slice(1, start, end).copy_(unmerged_indices(rows));
    values_.slice(0, start, end).copy_(unmerged_values(rows));
  };
  if (!values_.defined() || !values_.is_alias_of(values) || after > values_.size(0)) {
    std::vector<int64_t> sizes = values.sizes().vec();
    sizes[0] = 2 * after;
    indices_ = unmerged_indices(sum).new_empty({sum.sparse_dim(), sizes[0]});
    values_ = values.new_empty(sizes);
    put(sum, 0, before);
  }
  put(more, before, after);
  const at::Tensor total =
      unchecked_sparse_tensor(indices_.slice(1, 0, after), values_.slice(0, 0, after), sum.sizes());
  // Repeated rows must not make the sum far larger than a dense gradient.
  return unmerged_values(total).numel() > 2 * total.numel() ? total.coalesce() : total;
}

void GradientSums::take_gradients(const Tensors& parameters, double count) {
  const at::NoGradGuard no_grad;
  Tensors next = sums;  // The list is a copy, because its new tensors hold no values until the launch.
  next.resize(std::max(next.size(), parameters.size()));
  MultiTensorApply multi_apply(count);
  for (size_t index = 0; index < parameters.size(); ++index) {
    const at::Tensor gradient = std::exchange(parameters[index].mutable_grad(), at::Tensor());
    at::Tensor& sum = next[index];
    if (!gradient.defined()) continue;
    if (!sum.defined()) {
      sum = multi_apply.product(gradient);
    } else if (sum.is_sparse() && gradient.is_sparse()) {
      sum = sparse_buffers[index].appended(sum, multi_apply.product(gradient));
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
