// Saving, restoring and forking the state of LibTorch's default random number generators.
#pragma once

#include <functional>
#include <memory>
#include <shared_mutex>

#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/core/types.h"

namespace ampguard::internal {

// cuDNN's RNN dropout has a state of its own, which cannot be saved. Its masks follow from a snapshot only if the
// generator is set both when the snapshot is taken and when it is restored. Each time, cuDNN waits and builds its state
// again, so by default that is done only under deterministic algorithms.
enum class RnnMasks : uint8_t { kIfRepeatable, kAlways };

// RandomSnapshot holds the state of the CPU's generator. Given a CUDA device, it also holds the states of all CUDA
// devices, because replicas draw from those too.
class RandomSnapshot {
 public:
  explicit RandomSnapshot(at::Device device, RnnMasks masks = RnnMasks::kIfRepeatable);
  // `saved` comes from another snapshot's saved(). A generator that only one of the two has is left as it is.
  RandomSnapshot(at::Device device, const Tensors& saved);

  Tensors saved() const { return states_; }
  Tensors states_now() const;
  uint64_t cpu_seed() const;
  bool is_now() const;
  // A restore ignores other threads that draw from the generators. RandomScope takes back only this thread's draws.
  void restore() const;
  void restore_on_gpus() const;

 private:
  std::vector<at::Device> devices_ = {at::kCPU};
  Tensors states_;
  bool holds_rnn_masks_;
};

// RandomScope takes back the random numbers that this thread has drawn in a scope, but never those of another thread.
//
//   RandomScope random(device);
//   model.forward(input);
//   random.rewind();
//
// A data loader's workers share the CPU's generator. If it were rewound past their draws, they would draw the same
// numbers again. So the scope looks at that generator before and after each of this thread's random operators.
class RandomScope {
 public:
  explicit RandomScope(at::Device device, RnnMasks masks = RnnMasks::kIfRepeatable);
  ~RandomScope();
  RandomScope(const RandomScope&) = delete;
  RandomScope& operator=(const RandomScope&) = delete;

  const RandomSnapshot& start() const { return start_; }
  // This thread is alone until another thread is seen to draw from the CPU's generator.
  bool is_alone();
  bool has_drawn_on_cpu() const { return has_drawn_on_cpu_; }
  // From this call on, the scope lists the state from which each of this thread's random operators draws. That is the
  // state of the generator that the operator was given, or else of the CPU's, whatever other threads drew in between.
  void list_draws_afresh() { drawn_from_.emplace(); }
  Tensors states_drawn_from() const { return drawn_from_.value_or(Tensors()); }
  // rewind() does nothing unless this thread is alone.
  void rewind();

  // All open scopes of this thread count what `change` does to the CPU's generator as this thread's own draws.
  static void as_own(const std::function<void()>& change);

 private:
  static void around_draw(const std::optional<at::Generator>& given, const std::function<void()>& draw);
  static void as_own_from(const at::Tensor& before, const std::function<void()>& change);
  void note_state(const at::Tensor& state);

  RandomSnapshot start_;
  at::Tensor last_seen_;
  std::optional<Tensors> drawn_from_;
  bool is_alone_ = true;
  bool has_drawn_on_cpu_ = false;
  RandomScope* outer_;
  std::shared_ptr<void> wrapping_;
};

// Replicas that share a device draw from one generator, in no fixed order. GeneratorLock lets a block whose draws have
// to be repeated run while the other replicas wait.
//
//   const GeneratorLock shared(mutex_of_this_device);      // This surrounds a replica's forward pass.
//   const ScopeGuard alone = GeneratorLock::draw_alone();  // This stands anywhere inside it, on the same thread.
class GeneratorLock {
 public:
  explicit GeneratorLock(std::shared_mutex& mutex) : shared_(mutex), outer_(std::exchange(current(), &shared_)) {}
  ~GeneratorLock() { current() = outer_; }
  GeneratorLock(const GeneratorLock&) = delete;
  GeneratorLock& operator=(const GeneratorLock&) = delete;

  // The result holds the lock exclusively. Outside a replica, and inside another such scope, it does nothing.
  [[nodiscard]] static ScopeGuard draw_alone();

 private:
  using Lock = std::shared_lock<std::shared_mutex>;
  static Lock*& current();

  Lock shared_;
  Lock* outer_;
};

// While the result lives, the generator gives a sequence that follows from `seeds`. Afterwards it goes on where it was,
// so no number is drawn twice, whichever thread draws.
[[nodiscard]] std::shared_ptr<void> fork_rng(std::initializer_list<uint64_t> seeds, at::Device device = at::kCPU);

uint64_t seed_of(at::Device device);
// Ranks whose CPU generators are in the same state draw the same seed, and stay in the same state.
uint64_t draw_seed();
// reseed() gives the generator a new seed, which follows from its state and from `salt`.
void reseed(at::Device device, uint64_t salt);

}  // namespace ampguard::internal
