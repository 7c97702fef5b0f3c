#include "ampguard/ranks/internal/buffer_merge.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "ampguard/base/internal/packs.h"
#include "ampguard/base/internal/survey.h"
#include "ampguard/ranks/internal/meetings.h"

namespace ampguard::internal {
namespace {

using RuledBuffers = std::vector<RuledBuffer>;

RuledBuffers shared_buffers(const RuleBook& rules) {
  RuledBuffers buffers = rules.buffers();
  std::erase_if(buffers, [](const RuledBuffer& buffer) { return buffer.rule == BufferRule::kLocal; });
  return buffers;
}

bool is_mergeable(const at::Tensor& buffer) { return buffer.layout() == at::kStrided && !buffer.is_complex(); }

Tensors tensors_of(const RuledBuffers& buffers) {
  Tensors tensors;
  for (const RuledBuffer& buffer : buffers) tensors.push_back(buffer.tensor);
  return tensors;
}

// A mean, or the first rank's values, is a sum of weighted copies, and many go into one collective.
bool is_a_weighted_sum(BufferRule rule) { return rule == BufferRule::kMean || rule == BufferRule::kFirst; }

using Groups = std::map<std::pair<BufferRule, at::ScalarType>, RuledBuffers>;

void merge_by_summing(Ranks& ranks, const Groups& groups, double share, bool leads) {
  for (const bool floating : {true, false}) {
    std::vector<Tensors> targets;
    Tensors terms;
    for (const auto& [kind, buffers] : groups) {
      const auto [rule, type] = kind;
      if (at::isFloatingType(type) != floating || !is_a_weighted_sum(rule)) continue;
      // In fp64 the mean of equal values rounds back to that value.
      const at::Tensor& own = terms.emplace_back(
          pack(targets.emplace_back(tensors_of(buffers)), ranks.device()).to(floating ? at::kDouble : at::kLong));
      if (rule == BufferRule::kMean ? share == 0 : !leads) {
        own.zero_();
      } else if (rule == BufferRule::kMean) {
        own.mul_(share);
      }
    }
    if (terms.empty()) continue;
    const at::Tensor sum = at::cat(terms);
    ranks.collectives().all_reduce(sum).wait_on_stream();
    for (int64_t offset = 0, index = 0; index < std::ssize(terms); offset += terms[index++].numel())
      unpack(sum.narrow(0, offset, terms[index].numel()), targets[index]);
  }
}

}  // namespace

BufferMerge::BufferMerge(Ranks& ranks, RuleBook& rules, Tensors before)
    : ranks_(ranks),
      rules_(rules),
      before_(std::move(before)),
      buffers_(shared_buffers(rules)),
      changes_(look_for_changes()) {}

// For each buffer, a number that is 0 unless it has changed, and a hash if its rule is a guess.
at::Tensor BufferMerge::look_for_changes() const {
  Survey survey(buffers_.empty() ? at::kCPU : ranks_.device());
  for (const RuledBuffer& buffer : buffers_) {
    const at::Tensor now = is_mergeable(buffer.tensor) && !before_.empty() ? buffer.tensor : at::Tensor();
    const at::Tensor then = buffer.index < before_.size() ? before_[buffer.index] : at::Tensor();
    const bool is_comparable =
        now.defined() && then.defined() && then.sizes() == now.sizes() && then.options().type_equal(now.options());
    is_comparable ? survey.differences(now, then) : survey.hash(now);
    // On a CPU it costs nothing to learn first that a large mask is as it was.
    const bool is_as_it_was = is_comparable && now.is_cpu() && now.equal(then);
    survey.hash(buffer.is_guess && !is_as_it_was ? now : at::Tensor());
  }
  return survey.launch();
}

// Constant buffers, such as masks, are often the largest, and never have to be sent.
RuledBuffers BufferMerge::buffers_to_merge(const std::vector<double>& weights) const {
  std::vector<int64_t> sizes;
  for (const RuledBuffer& buffer : buffers_) sizes.push_back(is_mergeable(buffer.tensor) ? buffer.tensor.numel() : -1);
  const at::Tensor mine = at::cat({at::tensor(sizes, at::kLong).view({-1, 1}), changes_.wait().view({-1, 2})}, 1);
  const at::Tensor all = at::empty({ranks_.size(), std::ssize(buffers_), 3}, at::kLong);
  ranks_.meetings().host().all_gather(all, mine).wait();
  const auto of_rank = all.accessor<int64_t, 3>();

  RuledBuffers merged;
  for (int64_t index = 0; index < std::ssize(buffers_); ++index) {
    bool sizes_differ = false;
    bool has_changed = false;
    std::set<int64_t> hashes;
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      const auto theirs = of_rank[rank][index];
      sizes_differ = sizes_differ || theirs[0] != sizes[index];
      has_changed = has_changed || theirs[1] != 0;
      if (weights.at(rank) > 0) hashes.insert(theirs[1] != 0 ? theirs[2] : 0);
    }
    const RuledBuffer& buffer = buffers_[index];
    if (sizes_differ || (buffer.is_guess && hashes.size() > 1)) rules_.warn_of_difference(buffer, "ranks");
    if (!sizes_differ && has_changed && sizes[index] > 0) merged.push_back(buffer);
  }
  return merged;
}

void BufferMerge::merge_by_gathering(const RuledBuffers& alike, const std::vector<double>& weights) const {
  Tensors starts;
  for (const RuledBuffer& buffer : alike) {
    const at::Tensor& now = buffer.tensor;
    const at::Tensor& start =
        weights.at(ranks_.rank()) > 0 && buffer.index < before_.size() ? before_[buffer.index] : now;
    // One that has grown on every rank starts from nothing.
    starts.push_back(start.sizes() == now.sizes() ? start.to(now.scalar_type()) : now.new_zeros(now.sizes()));
  }
  const at::Tensor mine = pack(tensors_of(alike), ranks_.device());
  const at::Tensor all = mine.new_empty({ranks_.size(), mine.numel()});
  ranks_.collectives().all_gather(all, mine).wait_on_stream();
  Tensors copies;
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    if (weights.at(rank) > 0) copies.push_back(all[rank]);
  }
  unpack(combine(alike.front().rule, copies, {}, pack(starts, ranks_.device())), tensors_of(alike));
}

void BufferMerge::run(const std::vector<double>& weights) const {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  if (buffers_.empty() || total == 0) return;
  const at::NoGradGuard no_grad;
  Groups groups;
  for (const RuledBuffer& buffer : buffers_to_merge(weights))
    groups[{buffer.rule, buffer.tensor.scalar_type()}].push_back(buffer);
  for (const auto& [kind, alike] : groups) {
    if (!is_a_weighted_sum(kind.first)) merge_by_gathering(alike, weights);
  }
  const auto first = std::ranges::find_if(weights, [](double weight) { return weight > 0; });
  merge_by_summing(ranks_, groups, weights.at(ranks_.rank()) / total, first - weights.begin() == ranks_.rank());
}

}  // namespace ampguard::internal
