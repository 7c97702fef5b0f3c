// Replicas that share a device draw from one generator, in no fixed order. A block whose draws have to be repeated
// runs while the others wait.
//
//   const GeneratorLock shared(turns_of_this_device);  // around a replica's forward pass
//   const ScopeGuard alone = GeneratorLock::draw_alone();  // anywhere inside it, on the same thread
#pragma once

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
