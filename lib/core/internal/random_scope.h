// Takes back the random numbers that this thread has drawn in a scope, but never those of another thread.
//
//   RandomScope random(device);
//   model.forward(input);
//   random.rewind();
//
// A data loader's workers share the CPU's generator with us. If it were rewound past their draws, they would draw the
// same numbers again. So the scope looks at that generator before and after each of this thread's random operators.
#pragma once

#include "ampguard/core/internal/snapshots.h"

namespace ampguard::internal {

class RandomScope {
 public:
  explicit RandomScope(at::Device device, RnnMasks masks = RnnMasks::kIfRepeatable);
  ~RandomScope();
  RandomScope(const RandomScope&) = delete;
  RandomScope& operator=(const RandomScope&) = delete;

  const RandomSnapshot& start() const { return start_; }
  // Whether no other thread has been seen to draw from the CPU's generator.
  bool is_alone();
  bool has_drawn_on_cpu() const { return has_drawn_on_cpu_; }
  // It does nothing unless this thread is alone.
  void rewind();

  // Whatever `change` does to the CPU's generator counts as this thread's own doing, in all of its open scopes.
  static void as_own(const std::function<void()>& change);

 private:
  void look_at(const at::Tensor& state);

  RandomSnapshot start_;
  at::Tensor last_seen_;
  bool is_alone_ = true;
  bool has_drawn_on_cpu_ = false;
  RandomScope* outer_;
  std::shared_ptr<void> wrapping_;
};

// Until the result ends, the generator gives a stream of its own, which follows from these numbers. Then it goes
// on where it was. Nothing is drawn twice that way, whichever thread draws.
[[nodiscard]] std::shared_ptr<void> side_stream(std::initializer_list<uint64_t> seeds, at::Device device = at::kCPU);

uint64_t seed_of(at::Device device);
// It is the same on ranks whose generators are in the same state, and it moves each of them on alike.
uint64_t draw_seed();
// Gives the generator a new seed, which follows from its state and from `salt`.
void reseed(at::Device device, uint64_t salt);

}  // namespace ampguard::internal
