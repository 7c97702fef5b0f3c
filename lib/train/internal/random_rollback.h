// Gives back the random numbers that a left-out batch drew, so that training goes on as if it had never been there.
#pragma once

#include "ampguard/core/internal/random_state.h"
#include "ampguard/core/internal/state.h"

namespace ampguard::internal {

class RandomRollback final : public Part {
 public:
  explicit RandomRollback(at::Device device) : device_(device) {}

  // Once another thread has been seen to draw from the CPU's generator, that is never rewound again, because the
  // thread's next draw might hide behind one of ours.
  void note_other_threads(RandomScope& scope) { is_alone_ = is_alone_ && scope.is_alone(); }
  bool may_rewind(RandomScope& scope) {
    note_other_threads(scope);
    return is_alone_;
  }
  bool may_rewind() const { return is_alone_; }

  void give_back(RandomScope& scope) {
    if (!may_rewind(scope)) return;
    if (!scope.start().is_now()) returned_ = {.from = scope.start(), .to = RandomSnapshot(device_)};
    scope.rewind();
  }
  bool has_any() const { return returned_.has_value(); }
  void forget() { returned_.reset(); }

  // If a batch that began at `start` has drawn numbers that were given back, this returns the state past them. Those
  // numbers may be what made both batches fail, and would then make every later one fail too.
  std::optional<RandomSnapshot> state_past_returned(const RandomSnapshot& start) const {
    if (!returned_) return std::nullopt;
    const Tensors now = start.states_now();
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
    if (!returned_) return;
    out.own().in("returned_from").add(returned_->from.saved());
    out.own().in("returned_to").add(returned_->to.saved());
  }
  Restore check(const StateReader& in) override {
    const auto read = [&](const char* name) { return RandomSnapshot(device_, in.own().in(name).numbered()); };
    std::optional<Returned> loaded;
    if (in.own().has("returned_from/0")) loaded = {.from = read("returned_from"), .to = read("returned_to")};
    return [this, loaded] { returned_ = loaded; };
  }

 private:
  struct Returned {
    RandomSnapshot from;
    RandomSnapshot to;
  };

  at::Device device_;
  std::optional<Returned> returned_;
  bool is_alone_ = true;
};

}  // namespace ampguard::internal
