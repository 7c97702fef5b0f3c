// Takes back the random numbers that this thread has drawn in a scope, but never those of another thread.
//
//   RandomScope random(device);
//   model.forward(input);
//   random.rewind();
//
// A data loader's workers share the CPU's generator with us. If it were rewound past their draws, they would draw the
// same numbers again. So the scope looks at that generator before and after each of this thread's random operators.
#pragma once

#include <ATen/core/Generator.h>

#include "ampguard/core/types.h"

namespace ampguard::internal {

// The CPU's default generator and, given a CUDA device, those of all CUDA devices: replicas draw from them too.
//
// cuDNN's RNN dropout has a state of its own, which cannot be saved. Its masks follow from a snapshot only if the
// generator is set both when that is taken and when it is restored, and each time cuDNN waits and builds that state
// again.
enum class RnnMasks : uint8_t { kIfRepeatable, kAlways };

class RandomSnapshot {
 public:
  explicit RandomSnapshot(at::Device device, RnnMasks masks = RnnMasks::kIfRepeatable);
  // Of what another's saved() held. A generator that only one of the two has is left as it is.
  RandomSnapshot(at::Device device, const Tensors& saved);

  Tensors saved() const;
  Tensors states_now() const;  // of the same generators
  uint64_t cpu_seed() const;
  bool is_now() const;
  // These two set the generators whoever else draws from them. A RandomScope is for taking back one's own draws.
  void restore() const;
  void restore_on_gpus() const { restore_from(1); }

 private:
  void restore_from(size_t first) const;

  std::vector<std::pair<at::Generator, at::Tensor>> generators_and_states_;
  bool holds_rnn_masks_;
};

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
[[nodiscard]] std::shared_ptr<void> fork_rng(std::initializer_list<uint64_t> seeds, at::Device device = at::kCPU);

uint64_t seed_of(at::Device device);
// It is the same on ranks whose generators are in the same state, and it moves each of them on alike.
uint64_t draw_seed();
// Gives the generator a new seed, which follows from its state and from `salt`.
void reseed(at::Device device, uint64_t salt);

}  // namespace ampguard::internal

// Replicas that share a device draw from one generator, in no fixed order. A block whose draws have to be repeated
// runs while the others wait.
//
//   const GeneratorLock shared(turns_of_this_device);  // around a replica's forward pass
//   const ScopeGuard alone = GeneratorLock::draw_alone();  // anywhere inside it, on the same thread

#include <shared_mutex>

#include "ampguard/core/internal/scope_guard.h"

namespace ampguard::internal {

class GeneratorLock {
 public:
  explicit GeneratorLock(std::shared_mutex& turns) : shared_(turns), outer_(std::exchange(current(), &shared_)) {}
  ~GeneratorLock() { current() = outer_; }
  GeneratorLock(const GeneratorLock&) = delete;
  GeneratorLock& operator=(const GeneratorLock&) = delete;

  // Until the result ends. Outside a replica, and inside another such scope, it does nothing.
  [[nodiscard]] static ScopeGuard draw_alone() {
    Lock* const shared = std::exchange(current(), nullptr);
    if (shared == nullptr) return ScopeGuard(nullptr);
    shared->unlock();
    shared->mutex()->lock();
    return ScopeGuard([shared] {
      shared->mutex()->unlock();
      shared->lock();
      current() = shared;
    });
  }

 private:
  using Lock = std::shared_lock<std::shared_mutex>;

  static Lock*& current() {
    thread_local Lock* lock = nullptr;
    return lock;
  }

  Lock shared_;
  Lock* outer_;
};

}  // namespace ampguard::internal
