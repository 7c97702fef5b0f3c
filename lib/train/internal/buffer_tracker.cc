#include "ampguard/train/internal/buffer_tracker.h"

#include <numeric>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/operator_observers.h"
#include "ampguard/distributed/internal/control_plane.h"
#include "ampguard/io/internal/parameter_registry.h"

namespace ampguard::internal {
namespace {

bool is_plain(const at::Tensor& buffer) { return buffer.layout() == at::kStrided && !buffer.is_complex(); }

// After a load on fewer ranks, one rank goes on in the place of several, and so gets all that they had added to
// `merged`.
at::Tensor merged_copies(BufferRule rule, const Tensors& copies, std::vector<double> weights,
                         const at::Tensor& merged) {
  Tensors changed;
  std::vector<double> shares;
  for (size_t index = 0; index < copies.size(); ++index) {
    if (!is_plain(merged) || copies[index].sizes() != merged.sizes()) return copies.front();
    if (weights[index] == 0 && !differ(copies[index], merged)) continue;
    changed.push_back(copies[index]);
    shares.push_back(weights[index]);
  }
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
  for (double& share : shares) share = total > 0 ? share / total : 0;
  return changed.empty() ? merged : combine(rule, changed, shares, merged).to(merged.scalar_type());
}

}  // namespace

struct BufferTracker::SavedRank {
  NamedTensors own;  // These buffers differed from their last merged values.
  Tensors at_start;
  double weight = 0;
};

BufferTracker::Writes BufferTracker::writes_to(bool (*is_wanted)(const BufferInfo&)) const {
  Writes writes;
  if (ranks_ == nullptr) return writes;
  for (const BufferInfo& buffer : rules_.buffers()) {
    if (is_wanted(buffer) && buffer.tensor.has_storage() && !buffer.tensor.is_inference())
      writes.emplace_back(identity_of_memory(buffer.tensor), version_of(buffer.tensor));
  }
  return writes;
}

void BufferTracker::mark_merged() {
  if (ranks_ == nullptr) return;
  merged_ = BufferSnapshot(model_).saved();
  unruled_when_merged_ = writes_to(&has_no_rule);
  end_batch();
  load_hooks_.clear();
  for (const BufferInfo& buffer : rules_.buffers()) {
    const auto on_load = [this, buffer](const at::Tensor& /*values*/) {
      merged_[buffer.index] = buffer.tensor.clone();
    };
    if (is_counter(buffer))
      load_hooks_.push_back(
          register_master_hooks(buffer.tensor, {.set = on_load, .before_a_cast = [] { return at::Tensor(); }}));
  }
}

void BufferTracker::trace_data_buffers(const Tensors& batch, const std::function<void()>& forward) {
  BatchTracker flow(model_);
  flow.track(batch);
  const ScopeGuard even_on_error([&] {
    for (const at::Tensor& buffer : model_.buffers()) {
      if (flow.depends_on_batch(buffer)) data_buffers_.insert(identity_of(buffer));
    }
  });
  forward();
}

std::set<std::string> BufferTracker::names_of_data_buffers() const {
  std::set<std::string> names;
  for (const auto& item : model_.named_buffers()) {
    if (data_buffers_.contains(identity_of(*item))) names.insert(item.key());
  }
  return names;
}

void BufferTracker::put_back(const BufferSnapshot& before) const {
  before.restore([&](const at::Tensor& buffer) { return data_buffers_.contains(identity_of(buffer)); });
}

void BufferTracker::join_window(const BufferSnapshot& before) {
  if (!at_start_) at_start_ = before;
}

void BufferTracker::roll_back() const {
  if (at_start_) put_back(*at_start_);
}

// The check is queued before the step, so that one wait for the device serves both.
void BufferTracker::prepare_merge(const std::vector<double>& weights) {
  if (ranks_ == nullptr) return;
  weights_ = weights;
  merge_.emplace(*ranks_, rules_, merged_);
  if (ranks_->control_plane().on_any_rank(SyncPoint::kStep, writes_to(&has_no_rule) != unruled_when_merged_))
    merge_->refuse_differences(weights);
}

void BufferTracker::merge() {
  if (!merge_) return;
  merge_->run(weights_);
  merge_.reset();
  mark_merged();
}

void BufferTracker::follow_resets() {
  for (const BufferInfo& buffer : rules_.buffers()) {
    if (!is_counter(buffer) || buffer.index >= merged_.size()) continue;
    const at::Tensor now = buffer.tensor.detach().cpu().contiguous();
    const auto each = ranks_->control_plane().exchange(SyncPoint::kBatch, now.numel());
    at::Tensor& merged = merged_[buffer.index];
    if (std::ranges::count(each, merged.numel()) != std::ssize(each)) continue;
    const at::Tensor all = now.new_empty({ranks_->size(), now.numel()});
    ranks_->control_plane().host().all_gather(all, now).wait();
    const at::Tensor before = merged.cpu();
    const at::Tensor was_set =
        all.eq(all[0]).all(0).view(now.sizes()).logical_and(now.to(at::kDouble).abs().lt(before.to(at::kDouble).abs()));
    merged = now.where(was_set, before).to(merged.device());
  }
  end_batch();
}

void BufferTracker::save(const StateWriter& out) {
  if (at_start_) out.own().in("at_start").add(at_start_->saved());
  if (ranks_ == nullptr) return;
  if (ranks_->control_plane().on_any_rank(SyncPoint::kSave, were_counters_written())) follow_resets();
  out.own().add("weight", window_.total_count);
  for (const BufferInfo& buffer : rules_.buffers()) {
    const bool is_local =
        buffer.rule == BufferRule::kLocal || buffer.index >= merged_.size() || !is_plain(buffer.tensor);
    if (!is_local && !differ(buffer.tensor, merged_[buffer.index].to(buffer.tensor.device()))) continue;
    if (ranks_->rank() > 0) {
      out.own().in("own").add(buffer.name, buffer.tensor);
    } else if (!is_local) {
      out.in("merged").add(std::to_string(buffer.index), merged_[buffer.index]);
    }
  }
}

Part::Restore BufferTracker::check(const StateReader& in) {
  std::vector<SavedRank> saved;
  for (const StateReader& rank : in.ranks()) {
    const Tensors at_start = rank.in("at_start").numbered();
    saved.push_back({.own = rank.in("own").tensors(),
                     .at_start = at_start.empty() ? at_start : BufferSnapshot(model_, at_start).saved(),
                     .weight = rank.has("weight") ? rank.weight("weight") : 0});
  }
  return [this, saved, merged = in.in("merged").tensors()] { restore(saved, merged); };
}

void BufferTracker::restore(const std::vector<SavedRank>& saved, const NamedTensors& merged) {
  const size_t rank = ranks_ != nullptr ? ranks_->rank() : 0;
  const size_t size = ranks_ != nullptr ? ranks_->size() : 1;
  mark_merged();
  const bool is_open = std::ranges::any_of(saved, [](const SavedRank& each) { return !each.at_start.empty(); });
  Tensors at_start = is_open ? BufferSnapshot(model_).saved() : Tensors();
  for (const BufferInfo& buffer : rules_.buffers()) {
    const auto or_else = [&](const at::Tensor* found, const at::Tensor& otherwise) {
      return found != nullptr ? fit_for(buffer.tensor, *found).to(buffer.tensor.device()) : otherwise;
    };
    const at::Tensor base = or_else(merged.find(std::to_string(buffer.index)), buffer.tensor);
    if (ranks_ != nullptr && !base.is_same(buffer.tensor)) merged_[buffer.index] = base;
    const bool is_local = buffer.rule == BufferRule::kLocal;
    Tensors now;
    Tensors then;
    std::vector<double> weights;
    for (size_t from = is_local ? rank % saved.size() : rank; from < saved.size();
         from += is_local ? saved.size() : size) {
      now.push_back(from == 0 ? buffer.tensor : or_else(saved[from].own.find(buffer.name), base));
      then.push_back(saved[from].at_start.empty() ? now.back() : saved[from].at_start[buffer.index]);
      weights.push_back(saved[from].weight);
    }
    const auto inherited = [&](const Tensors& copies) {
      return copies.empty()       ? base
             : copies.size() == 1 ? copies.front()
                                  : merged_copies(buffer.rule, copies, weights, base);
    };
    if (is_open) at_start[buffer.index] = inherited(then).detach().clone();
    if (const at::Tensor values = inherited(now); !values.is_same(buffer.tensor))
      overwrite_buffer(buffer.tensor, values);
  }
  // A buffer that has several names stands in each of its places.
  const Tensors all = model_.buffers();
  std::unordered_map<const void*, size_t> first_place;
  for (size_t index = 0; index < at_start.size(); ++index)
    at_start[index] = at_start[first_place.try_emplace(identity_of(all[index]), index).first->second];
  at_start_.reset();
  if (is_open) at_start_.emplace(model_, at_start);
  end_batch();
}

}  // namespace ampguard::internal
