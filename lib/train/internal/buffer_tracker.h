// Tracks the model's buffers during training. It keeps their values from the start of the open window, so that a
// skipped step can put them back. On several ranks it also keeps their values from the last merge, so that whatever a
// rank has written since is counted once. A counter is a buffer with the rule kSum.
#pragma once

#include <set>
#include <unordered_set>

#include "ampguard/distributed/internal/buffer_merge.h"
#include "ampguard/train/internal/gradient_accumulator.h"

namespace ampguard::internal {

class BufferTracker final : public Part {
 public:
  BufferTracker(const TrainerContext& context, const GradientAccumulator& window)
      : model_(context.model), rules_(context.buffer_rules), ranks_(context.options.ranks.get()), window_(window) {}

  // Records that the ranks' buffers have just been made equal.
  void mark_merged();

  // Runs `forward`, and notes which buffers store values that are computed from `batch`. If such a buffer has grown,
  // put_back() shrinks it again. Any other buffer that has only grown is a cache, and stays.
  void trace_data_buffers(const Tensors& batch, const std::function<void()>& forward);
  std::set<std::string> names_of_data_buffers() const;
  void put_back(const BufferSnapshot& before) const;

  // A micro-batch that began with the buffers at `before` has joined the window.
  void join_window(const BufferSnapshot& before);
  void roll_back() const;
  void end_window() { at_start_.reset(); }

  // All ranks call these two together, before and after a step. `weights` has each rank's weight in the window.
  void prepare_merge(const std::vector<double>& weights);
  void merge();

  // A write to a counter after this call comes from the program, and not from a forward pass.
  void end_batch() { counters_after_batch_ = writes_to(&BufferTracker::is_counter); }
  bool were_counters_written() const {
    return ranks_ != nullptr && writes_to(&BufferTracker::is_counter) != counters_after_batch_;
  }
  // All ranks call this together. A counter that all have lowered to one value was reset, and counts on from there.
  void follow_resets();

  // This part is restored after the model's, which holds rank 0's buffers.
  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

 private:
  struct SavedRank;
  // Each buffer's address and version together show whether it has been written.
  using Writes = std::vector<std::pair<const void*, int64_t>>;
  static bool is_counter(const BufferInfo& buffer) { return buffer.rule == BufferRule::kSum; }
  static bool has_no_rule(const BufferInfo& buffer) { return buffer.lacks_rule; }
  Writes writes_to(bool (*is_wanted)(const BufferInfo&)) const;
  void restore(const std::vector<SavedRank>& saved, const NamedTensors& merged);

  torch::nn::Module& model_;
  const BufferRuleTable& rules_;
  Ranks* ranks_;
  const GradientAccumulator& window_;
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
