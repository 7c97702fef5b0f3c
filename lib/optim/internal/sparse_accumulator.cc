#include "ampguard/optim/internal/sparse_accumulator.h"

#include "ampguard/core/internal/libtorch_private.h"

namespace ampguard::internal {

at::Tensor SparseAccumulator::appended(const at::Tensor& sum, const at::Tensor& more) {
  // LibTorch says why these cannot be added.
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
  // Rows that repeat must not make it far larger than a dense gradient.
  return unmerged_values(total).numel() > 2 * total.numel() ? total.coalesce() : total;
}

}  // namespace ampguard::internal
