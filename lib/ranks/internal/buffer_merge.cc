#include "ampguard/ranks/internal/buffer_merge.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <c10/core/GradMode.h>

#include <algorithm>
#include <numeric>

#include "ampguard/base/internal/snapshots.h"
#include "ampguard/ranks/internal/meetings.h"

namespace ampguard::internal {
namespace {

// Constant buffers, such as masks, are often the largest, and never have to be sent.
Tensors buffers_to_merge(Ranks& ranks, const Tensors& buffers, const Tensors& before) {
  std::vector<int64_t> sizes;
  Tensors changed;
  for (size_t index = 0; index < buffers.size(); ++index) {
    const at::Tensor& buffer = buffers[index];
    const bool mergeable = buffer.layout() == at::kStrided && !buffer.is_complex();
    sizes.push_back(mergeable ? buffer.numel() : -1);
    const bool comparable = mergeable && index < before.size() && before[index].sizes() == buffer.sizes();
    changed.push_back(comparable ? buffer.ne(before[index]).any().to(ranks.device())
                                 : at::full({}, !before.empty(), at::device(ranks.device()).dtype(at::kBool)));
  }
  const at::Tensor mine = at::stack({at::tensor(sizes, at::kLong), at::stack(changed).to(at::kCPU, at::kLong)});
  const at::Tensor all = at::empty({ranks.size(), 2, std::ssize(buffers)}, at::kLong);
  ranks.meetings().host().all_gather(all, mine).wait();
  const at::Tensor chosen = all.select(1, 0).eq(mine[0]).all(0).logical_and(all.select(1, 1).any(0));

  Tensors merged;
  for (size_t index = 0; index < buffers.size(); ++index) {
    if (chosen.const_data_ptr<bool>()[index] && sizes[index] > 0) merged.push_back(buffers[index]);
  }
  return merged;
}

}  // namespace

void merge_buffers(Ranks& ranks, const Tensors& buffers, const Tensors& before, const std::vector<double>& weights) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  if (buffers.empty() || total == 0) return;
  const at::NoGradGuard no_grad;
  const Tensors merged = buffers_to_merge(ranks, buffers, before);
  const double share = weights.at(ranks.rank()) / total;
  const bool leads =
      std::ranges::find_if(weights, [](double weight) { return weight > 0; }) - weights.begin() == ranks.rank();

  for (const bool floating : {true, false}) {
    // In fp64 the mean of equal values rounds back to that value.
    const auto options = at::device(ranks.device()).dtype(floating ? at::kDouble : at::kLong);
    Tensors of_this_kind = merged;
    std::erase_if(of_this_kind, [&](const at::Tensor& buffer) { return buffer.is_floating_point() != floating; });
    if (of_this_kind.empty()) continue;
    Tensors flat;
    for (const at::Tensor& buffer : of_this_kind) flat.push_back(buffer.reshape(-1).to(options));
    const at::Tensor sum = at::cat(flat);
    if (floating ? share == 0 : !leads) {
      sum.zero_();
    } else if (floating) {
      sum.mul_(share);
    }
    ranks.collectives().all_reduce(sum).wait();
    for (int64_t offset = 0; const at::Tensor& buffer : of_this_kind) {
      overwrite_buffer(buffer, sum.narrow(0, offset, buffer.numel()).view(buffer.sizes()));
      offset += buffer.numel();
    }
  }
}

}  // namespace ampguard::internal
