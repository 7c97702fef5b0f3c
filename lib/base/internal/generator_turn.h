// Replicas that share a device draw from one generator, in no fixed order. A block whose draws have to be repeated
// runs while the others wait.
//
//   const GeneratorTurn shared(turns_of_this_device);  // around a replica's forward pass
//   const OnExit alone = GeneratorTurn::draw_alone();  // anywhere inside it, on the same thread
#pragma once

#include <shared_mutex>

#include "ampguard/base/internal/on_exit.h"

namespace ampguard::internal {

class GeneratorTurn {
 public:
  explicit GeneratorTurn(std::shared_mutex& turns) : shared_(turns), outer_(std::exchange(current(), &shared_)) {}
  ~GeneratorTurn() { current() = outer_; }
  GeneratorTurn(const GeneratorTurn&) = delete;
  GeneratorTurn& operator=(const GeneratorTurn&) = delete;

  // Until the result ends. Outside a replica, and inside another such scope, it does nothing.
  [[nodiscard]] static OnExit draw_alone() {
    Lock* const shared = std::exchange(current(), nullptr);
    if (shared == nullptr) return OnExit(nullptr);
    shared->unlock();
    shared->mutex()->lock();
    return OnExit([shared] {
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
