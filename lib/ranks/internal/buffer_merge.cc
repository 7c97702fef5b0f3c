#include "ampguard/ranks/internal/buffer_merge.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <c10/core/GradMode.h>

#include <algorithm>
#include <numeric>

#include "ampguard/base/internal/snapshots.h"
#include "ampguard/ranks/internal/meetings.h"

namespace ampguard::internal {
namespace {

using RuledBuffers = std::vector<RuledBuffer>;

// Constant buffers, such as masks, are often the largest, and never have to be sent.
RuledBuffers buffers_to_merge(Ranks& ranks, RuleBook& rules, const RuledBuffers& buffers, const Tensors& before) {
  std::vector<int64_t> sizes;
  Tensors changed;
  for (const RuledBuffer& ruled : buffers) {
    const at::Tensor& buffer = ruled.tensor;
    const bool mergeable = buffer.layout() == at::kStrided && !buffer.is_complex();
    sizes.push_back(mergeable ? buffer.numel() : -1);
    const bool comparable = mergeable && ruled.index < before.size() && before[ruled.index].sizes() == buffer.sizes();
    changed.push_back(comparable ? buffer.ne(before[ruled.index]).any().to(ranks.device())
                                 : at::full({}, !before.empty(), at::device(ranks.device()).dtype(at::kBool)));
  }
  const at::Tensor mine = at::stack({at::tensor(sizes, at::kLong), at::stack(changed).to(at::kCPU, at::kLong)});
  const at::Tensor all = at::empty({ranks.size(), 2, std::ssize(buffers)}, at::kLong);
  ranks.meetings().host().all_gather(all, mine).wait();
  const at::Tensor alike = all.select(1, 0).eq(mine[0]).all(0);
  const at::Tensor any_changed = all.select(1, 1).any(0).to(at::kBool);

  RuledBuffers merged;
  for (size_t index = 0; index < buffers.size(); ++index) {
    if (!alike.const_data_ptr<bool>()[index]) {
      rules.warn_of_difference(buffers[index], "ranks");
    } else if (any_changed.const_data_ptr<bool>()[index] && sizes[index] > 0) {
      merged.push_back(buffers[index]);
    }
  }
  return merged;
}

// A mean, or the first rank's values, is a sum of weighted copies, and many go into one collective.
bool is_a_weighted_sum(const RuledBuffer& buffer) {
  return buffer.rule == BufferRule::kMean || buffer.rule == BufferRule::kFirst;
}

void merge_by_summing(Ranks& ranks, const RuledBuffers& buffers, double share, bool leads) {
  for (const bool floating : {true, false}) {
    // In fp64 the mean of equal values rounds back to that value.
    const auto options = at::device(ranks.device()).dtype(floating ? at::kDouble : at::kLong);
    Tensors targets;
    Tensors flat;
    for (const RuledBuffer& buffer : buffers) {
      if (buffer.tensor.is_floating_point() != floating || !is_a_weighted_sum(buffer)) continue;
      const at::Tensor own = targets.emplace_back(buffer.tensor).reshape(-1).to(options);
      const bool averages = buffer.rule == BufferRule::kMean;
      flat.push_back((averages ? share == 0 : !leads) ? own.new_zeros(own.sizes()) : (averages ? own.mul(share) : own));
    }
    if (targets.empty()) continue;
    const at::Tensor sum = at::cat(flat);
    ranks.collectives().all_reduce(sum).wait();
    for (int64_t offset = 0; const at::Tensor& buffer : targets) {
      overwrite_buffer(buffer, sum.narrow(0, offset, buffer.numel()).view(buffer.sizes()));
      offset += buffer.numel();
    }
  }
}

// Each rank's copy that counts, on the ranks' device.
Tensors gather_copies(Ranks& ranks, const at::Tensor& own, const std::vector<double>& weights) {
  const at::Tensor mine = own.detach().to(ranks.device()).contiguous();
  const at::Tensor all = mine.new_empty({ranks.size(), mine.numel()});
  ranks.collectives().all_gather(all, mine).wait();
  Tensors copies;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (weights.at(rank) > 0) copies.push_back(all[rank].view(own.sizes()));
  }
  return copies;
}

void warn_of_guesses(Ranks& ranks, RuleBook& rules, const RuledBuffers& guesses, const Tensors& own, bool counts) {
  if (guesses.empty()) return;
  const at::Tensor differences = at::zeros({std::ssize(guesses)}, at::kLong);
  for (size_t index = 0; index < guesses.size() && counts; ++index) {
    // A mean of equal fp64 values may be off by its last bit.
    const at::ScalarType type = own[index].is_floating_point() ? at::kFloat : own[index].scalar_type();
    differences.data_ptr<int64_t>()[index] = differ(own[index].to(type), guesses[index].tensor.to(type)) ? 1 : 0;
  }
  ranks.meetings().host().all_reduce(differences).wait();
  for (size_t index = 0; index < guesses.size(); ++index) {
    if (differences.const_data_ptr<int64_t>()[index] > 0) rules.warn_of_difference(guesses[index], "ranks");
  }
}

}  // namespace

void merge_buffers(Ranks& ranks, RuleBook& rules, const Tensors& before, const std::vector<double>& weights) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  RuledBuffers buffers = rules.buffers();
  std::erase_if(buffers, [](const RuledBuffer& buffer) { return buffer.rule == BufferRule::kLocal; });
  if (buffers.empty() || total == 0) return;
  const at::NoGradGuard no_grad;
  buffers = buffers_to_merge(ranks, rules, buffers, before);
  const double share = weights.at(ranks.rank()) / total;
  const bool leads =
      std::ranges::find_if(weights, [](double weight) { return weight > 0; }) - weights.begin() == ranks.rank();

  RuledBuffers guesses;
  Tensors own;
  for (const RuledBuffer& buffer : buffers) {
    if (buffer.is_guess) own.push_back(guesses.emplace_back(buffer).tensor.clone());
    if (is_a_weighted_sum(buffer)) continue;
    at::Tensor start = share > 0 && buffer.index < before.size() ? before[buffer.index] : buffer.tensor;
    // One that has grown on every rank starts from nothing.
    if (start.sizes() != buffer.tensor.sizes()) start = buffer.tensor.new_zeros(buffer.tensor.sizes());
    overwrite_buffer(buffer.tensor,
                     combine(buffer.rule, gather_copies(ranks, buffer.tensor, weights), {}, start.to(ranks.device())));
  }
  merge_by_summing(ranks, buffers, share, leads);
  warn_of_guesses(ranks, rules, guesses, own, share > 0);
}

}  // namespace ampguard::internal
