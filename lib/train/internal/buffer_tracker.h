// The model's buffers over a run: what they were when the open window began, so that a skipped step can put them back,
// and on several ranks what they were at the last merge, so that whatever a rank has written since is counted once.
#pragma once

#include <unordered_set>

#include "ampguard/core/internal/snapshots.h"
#include "ampguard/core/internal/state.h"
#include "ampguard/distributed/internal/buffer_merge.h"

namespace ampguard::internal {

class BufferTracker final : public Part {
 public:
  // `ranks` is null in one process. `weight` gives this rank's weight in the open window.
  BufferTracker(torch::nn::Module& model, const BufferRuleTable& rules, Ranks* ranks, std::function<double()> weight)
      : model_(model), rules_(rules), ranks_(ranks), weight_(std::move(weight)) {}

  // The ranks' buffers have just been made equal.
  void mark_merged();

  // It runs `forward`, and notes which buffers take in what is computed from `batch`. put_back() shrinks those again.
  void trace_data_buffers(const Tensors& batch, const std::function<void()>& forward);
  void put_back(const BufferSnapshot& before) const;

  // A micro-batch that began with the buffers at `before` has joined the window.
  void join_window(const BufferSnapshot& before);
  void roll_back() const;
  void end_window() { at_start_.reset(); }

  // These two are collective, and go around a step. `weights` has one for each rank.
  void prepare_merge(const std::vector<double>& weights);
  void merge();

  // What happens to a kSum buffer after this is the program's doing, and not the forward pass's.
  void end_batch() { counters_after_batch_ = writes_to(&BufferTracker::is_counter); }
  bool were_counters_written() const {
    return ranks_ != nullptr && writes_to(&BufferTracker::is_counter) != counters_after_batch_;
  }
  // Collective. A counter that all ranks have lowered to one value was set, and starts again from there.
  void follow_resets();

  // The state is restored after the model's, which holds rank 0's buffers.
  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

 private:
  struct SavedRank;
  // The memory of each buffer, and its count of writes.
  using Writes = std::vector<std::pair<const void*, int64_t>>;
  static bool is_counter(const BufferInfo& buffer) { return buffer.rule == BufferRule::kSum; }
  static bool has_no_rule(const BufferInfo& buffer) { return buffer.lacks_rule; }
  Writes writes_to(bool (*is_wanted)(const BufferInfo&)) const;
  void restore(const std::vector<SavedRank>& saved, const NamedTensors& merged);

  torch::nn::Module& model_;
  const BufferRuleTable& rules_;
  Ranks* ranks_;
  std::function<double()> weight_;
  std::optional<BufferSnapshot> at_start_;
  std::unordered_set<const void*> data_buffers_;
  Tensors merged_;
  std::optional<BufferMerge> merge_;
  std::vector<double> weights_;
  Writes unruled_when_merged_;
  Writes counters_after_batch_;
  std::vector<std::shared_ptr<void>> load_hooks_;
};

}  // namespace ampguard::internal
