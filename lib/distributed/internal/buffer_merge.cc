#include "ampguard/distributed/internal/buffer_merge.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "ampguard/core/internal/multi_tensor.h"
#include "ampguard/distributed/internal/rank_sync.h"

namespace ampguard::internal {
namespace {

std::vector<BufferInfo> shared_buffers(const BufferRuleTable& rules) {
  std::vector<BufferInfo> buffers = rules.buffers();
  std::erase_if(buffers, [](const BufferInfo& buffer) { return buffer.rule == BufferRule::kLocal; });
  return buffers;
}

bool is_mergeable(const at::Tensor& buffer) { return buffer.layout() == at::kStrided && !buffer.is_complex(); }

Tensors tensors_of(const std::vector<BufferInfo>& buffers) {
  Tensors tensors;
  for (const BufferInfo& buffer : buffers) tensors.push_back(buffer.tensor);
  return tensors;
}

// A mean, or the first rank's values, is a sum of weighted copies, and many go into one collective.
bool is_a_weighted_sum(BufferRule rule) { return rule == BufferRule::kMean || rule == BufferRule::kFirst; }

}  // namespace

BufferMerge::BufferMerge(Ranks& ranks, const BufferRuleTable& rules, Tensors before)
    : ranks_(ranks), before_(std::move(before)), buffers_(shared_buffers(rules)), changes_(look_for_changes()) {}

// Each buffer gets two numbers: one that is 0 unless it has changed, and a hash of its values if it lacks a rule.
at::Tensor BufferMerge::look_for_changes() const {
  MultiTensorReduce multi_reduce(buffers_.empty() ? at::kCPU : ranks_.device());
  for (const BufferInfo& buffer : buffers_) {
    const at::Tensor now = is_mergeable(buffer.tensor) ? buffer.tensor : at::Tensor();
    const at::Tensor then = buffer.index < before_.size() ? before_[buffer.index] : at::Tensor();
    const bool is_comparable =
        now.defined() && then.defined() && then.sizes() == now.sizes() && then.options().type_equal(now.options());
    is_comparable ? multi_reduce.differences(now, then) : multi_reduce.hash(now);
    // On a CPU it costs nothing to learn first that a large mask is as it was.
    const bool is_as_it_was = is_comparable && now.is_cpu() && now.equal(then);
    multi_reduce.hash(buffer.lacks_rule && !is_as_it_was ? now : at::Tensor());
  }
  return multi_reduce.launch();
}

// The plan leaves out buffers that no rank has changed. Those, such as masks, are often the largest.
BufferMerge::Plan BufferMerge::make_plan(const std::vector<double>& weights) const {
  struct Facts {
    int64_t size;
    int64_t type;
    int64_t change;
    int64_t hash;
  };
  const auto* changes = changes_.wait().const_data_ptr<int64_t>();
  std::vector<Facts> mine;
  for (const BufferInfo& buffer : buffers_) {
    mine.push_back({.size = is_mergeable(buffer.tensor) ? buffer.tensor.numel() : -1,
                    .type = static_cast<int64_t>(buffer.tensor.scalar_type()),
                    .change = changes[2 * mine.size()],
                    .hash = changes[(2 * mine.size()) + 1]});
  }
  std::vector<Facts> all(ranks_.size() * mine.size());
  const auto bytes_of = [](std::vector<Facts>& facts) {
    return at::from_blob(facts.data(), {static_cast<int64_t>(facts.size() * sizeof(Facts))}, at::kByte);
  };
  ranks_.control_plane().host().all_gather(bytes_of(all), bytes_of(mine)).wait();

  Plan plan;
  for (size_t index = 0; index < mine.size(); ++index) {
    bool sizes_differ = false;
    bool has_changed = false;
    auto type = static_cast<at::ScalarType>(all[index].type);
    std::set<int64_t> hashes;
    std::set<int> counted;
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      const Facts& theirs = all[(rank * mine.size()) + index];
      sizes_differ = sizes_differ || theirs.size != mine[index].size;
      has_changed = has_changed || theirs.change != 0;
      type = c10::promoteTypes(type, static_cast<at::ScalarType>(theirs.type));
      if (weights.at(rank) > 0 || (theirs.change != 0 && !is_a_weighted_sum(buffers_[index].rule)))
        counted.insert(rank);
      if (weights.at(rank) > 0) hashes.insert(theirs.change != 0 ? theirs.hash : 0);
    }
    const BufferInfo& buffer = buffers_[index];
    if (buffer.lacks_rule ? !sizes_differ && hashes.size() > 1 : sizes_differ) refuse_difference(buffer, "ranks");
    if (!sizes_differ && has_changed && mine[index].size > 0) plan[{buffer.rule, type, counted}].push_back(buffer);
  }
  return plan;
}

void BufferMerge::merge_by_gathering(const Buffers& alike, const Kind& kind) const {
  const auto& [rule, type, counted] = kind;
  Tensors starts;
  for (const BufferInfo& buffer : alike) {
    const at::Tensor& now = buffer.tensor;
    const at::Tensor& start = buffer.index < before_.size() ? before_[buffer.index] : now;
    // A buffer that has grown on every rank starts from zeros.
    starts.push_back(start.sizes() == now.sizes() ? start : now.new_zeros(now.sizes()));
  }
  const at::Tensor mine = flatten_tensors(tensors_of(alike), at::device(ranks_.device()).dtype(type));
  const at::Tensor all = mine.new_empty({ranks_.size(), mine.numel()});
  ranks_.collectives().all_gather(all, mine).wait_on_stream();
  before_waiting_for_device(ranks_);
  Tensors copies;
  for (const int rank : counted) copies.push_back(all[rank]);
  unflatten_into(combine(rule, copies, {}, flatten_tensors(starts, mine.options())).to(type), tensors_of(alike));
}

void BufferMerge::merge_by_summing(const Plan& plan, bool floating, const std::vector<double>& weights) const {
  const double share = weights.at(ranks_.rank()) / std::accumulate(weights.begin(), weights.end(), 0.0);
  const bool leads =
      std::ranges::find_if(weights, [](double weight) { return weight > 0; }) - weights.begin() == ranks_.rank();
  std::vector<std::pair<Tensors, at::ScalarType>> targets;
  Tensors terms;
  for (const auto& [kind, buffers] : plan) {
    const auto& [rule, type, counted] = kind;
    if (at::isFloatingType(type) != floating || !is_a_weighted_sum(rule)) continue;
    const Tensors& alike = targets.emplace_back(tensors_of(buffers), type).first;
    // In fp64 the mean of equal values rounds back to that value.
    const at::Tensor& own = terms.emplace_back(
        flatten_tensors(alike, at::device(ranks_.device()).dtype(type)).to(floating ? at::kDouble : at::kLong));
    if (rule == BufferRule::kMean ? share == 0 : !leads) {
      own.zero_();
    } else if (rule == BufferRule::kMean) {
      own.mul_(share);
    }
  }
  if (terms.empty()) return;
  const at::Tensor sum = at::cat(terms);
  ranks_.collectives().all_reduce(sum).wait_on_stream();
  before_waiting_for_device(ranks_);
  for (int64_t offset = 0, index = 0; index < std::ssize(terms); offset += terms[index++].numel())
    unflatten_into(sum.narrow(0, offset, terms[index].numel()).to(targets[index].second), targets[index].first);
}

void BufferMerge::run(const std::vector<double>& weights) const {
  if (buffers_.empty() || std::ranges::all_of(weights, [](double weight) { return weight == 0; })) return;
  const at::NoGradGuard no_grad;
  const Plan plan = make_plan(weights);
  or_end_job(ranks_.collectives(), [&] {
    for (const auto& [kind, alike] : plan) {
      if (!is_a_weighted_sum(kind.rule)) merge_by_gathering(alike, kind);
    }
    for (const bool floating : {true, false}) merge_by_summing(plan, floating, weights);
  });
}

}  // namespace ampguard::internal
