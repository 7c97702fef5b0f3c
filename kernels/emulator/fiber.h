// A Fiber has a stack of its own, which the calling thread can switch to and back from.
#pragma once

#include <setjmp.h>  // NOLINT(modernize-deprecated-headers): sigjmp_buf is POSIX, not in <csetjmp>

#include <cstddef>
#include <functional>

namespace ampguard::kernels::emulator {

class Fiber {
 public:
  // `body` first runs at the first resume(). It never returns: it suspends, and is dropped with the fiber.
  explicit Fiber(std::function<void()> body);
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Runs the fiber until it suspends. Call this from outside the fiber.
  void resume();
  // Goes back to the caller of resume(). Call this from inside the fiber.
  void suspend();

 private:
  static void enter();

  std::function<void()> body_;
  void* stack_ = nullptr;
  bool started_ = false;
  sigjmp_buf inside_{};
  sigjmp_buf outside_{};
  const void* outside_stack_ = nullptr;
  size_t outside_stack_size_ = 0;
};

}  // namespace ampguard::kernels::emulator
