// The generators as parts of a run: what a left-out batch gave back, and what the data source drew from.
#pragma once

#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <map>

#include "ampguard/base/internal/snapshots.h"
#include "ampguard/checkpoint/internal/state.h"

namespace ampguard::internal {

inline bool has_drawn_since(const RandomSnapshot& then, at::Device device) {
  return !std::ranges::equal(then.saved(), RandomSnapshot(device).saved(), &at::Tensor::equal);
}

class RandomState final : public Part {
 public:
  explicit RandomState(at::Device device) : device_(device) {}

  // Building a data loader draws random numbers, and that may happen between load() and fit().
  void go_back_to_the_load() {
    if (const auto loaded = std::exchange(loaded_, std::nullopt)) loaded->restore();
  }
  void go_on_from_here() { loaded_.reset(); }

  // For a batch that began at `start` and is left out.
  void give_back(const RandomSnapshot& start) {
    if (has_drawn_since(start, device_)) returned_ = {.from = start, .to = RandomSnapshot(device_)};
    start.restore();
  }
  bool has_given_back() const { return returned_.has_value(); }
  void keep() { returned_.reset(); }

  // If a batch that began at `start` has drawn numbers that were given back, the state past them. Those numbers may be
  // what made both batches fail, and would then make every later one fail too.
  std::optional<RandomSnapshot> past_returned_numbers(const RandomSnapshot& start) const {
    if (!returned_) return std::nullopt;
    const Tensors now = RandomSnapshot(device_).saved();
    const Tensors from = returned_->from.saved();
    const Tensors to = returned_->to.saved();
    Tensors fresh = start.saved();
    bool any = false;
    for (size_t each = 0; each < now.size(); ++each) {
      if (!fresh[each].equal(from[each]) || now[each].equal(from[each]) || to[each].equal(from[each])) continue;
      fresh[each] = to[each];
      any = true;
    }
    return any ? std::optional(RandomSnapshot(device_, fresh)) : std::nullopt;
  }

  void save(const StateWriter& out) override {
    out.add(RandomSnapshot(device_).saved());
    if (loaded_ && has_drawn_since(*loaded_, device_)) out.in("loaded").add(loaded_->saved());
    if (!returned_) return;
    out.in("returned_from").add(returned_->from.saved());
    out.in("returned_to").add(returned_->to.saved());
  }
  Restore check(const StateReader& in) override {
    const RandomSnapshot saved(device_, in.numbered());
    const auto read = [&](const char* name) { return RandomSnapshot(device_, in.in(name).numbered()); };
    RandomState next(device_);
    next.loaded_ = in.has("loaded/0") ? read("loaded") : saved;
    if (in.has("returned_from/0")) next.returned_ = {.from = read("returned_from"), .to = read("returned_to")};
    return [this, saved, next] {
      saved.restore();
      *this = next;
    };
  }

 private:
  struct Returned {
    RandomSnapshot from;
    RandomSnapshot to;
  };

  at::Device device_;
  std::optional<RandomSnapshot> loaded_;  // from load() until the next batch
  std::optional<Returned> returned_;
};

// A source shares the generators with the loss function. To draw the same numbers when an epoch is gone through again,
// it needs the state that it had at each turn after which it drew any.
class SourceDraws final : public Part {
 public:
  explicit SourceDraws(at::Device device) : device_(device) {}

  // The source has run, from `before`, after `turn` batches.
  void note(int64_t turn, const RandomSnapshot& before, bool seekable) {
    // 5 kB each. A source that seeks goes back to the last alone.
    constexpr size_t kMostKept = 1024;
    if (!has_drawn_since(before, device_)) return;
    states_[turn] = before.saved();
    while (states_.size() > (seekable ? 1 : kMostKept)) states_.erase(states_.begin());
  }
  // False if it drew nothing there.
  bool replay(int64_t turn) const {
    const auto found = states_.find(turn);
    if (found != states_.end()) RandomSnapshot(device_, found->second).restore();
    return found != states_.end();
  }

  void save(const StateWriter& out) override {
    if (states_.empty()) return;
    std::vector<int64_t> turns;
    std::vector<Tensors> by_generator(states_.begin()->second.size());
    for (const auto& [turn, state] : states_) {
      turns.push_back(turn);
      for (size_t each = 0; each < state.size(); ++each) by_generator.at(each).push_back(state[each]);
    }
    out.add("turns", at::tensor(turns, at::kLong));
    for (size_t each = 0; each < by_generator.size(); ++each)
      out.add(std::to_string(each), at::stack(by_generator[each]));
  }
  Restore check(const StateReader& in) override {
    std::map<int64_t, Tensors> states;
    for (int64_t index = 0; in.has("turns") && index < in.any("turns").numel(); ++index) {
      Tensors state = in.numbered();
      for (at::Tensor& each : state) each = each[index].clone();
      states[in.any("turns")[index].item<int64_t>()] = RandomSnapshot(device_, state).saved();
    }
    return [this, states] { states_ = states; };
  }

 private:
  at::Device device_;
  std::map<int64_t, Tensors> states_;
};

}  // namespace ampguard::internal
