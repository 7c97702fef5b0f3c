// A context starts the fiber, and jumps do every later switch: swapcontext makes a system call each time, and a
// launch switches thousands of times. The fortified siglongjmp would refuse to change stacks.
#undef _FORTIFY_SOURCE

#include "kernels/emulator/fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdlib>
#include <new>
#include <utility>

// These functions exist only under AddressSanitizer, which has to be told which stack is in use.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** saved, const void* stack, size_t size);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* saved, const void** old_stack, size_t* old_size);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* memory, size_t size);
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace ampguard::kernels::emulator {
namespace {

constexpr size_t kStackSize = size_t{256} * 1024;
constexpr size_t kGuardSize = size_t{64} * 1024;

thread_local Fiber* starting = nullptr;

void announce_switch(void** saved, const void* stack, size_t size) {
  if (__sanitizer_start_switch_fiber != nullptr) __sanitizer_start_switch_fiber(saved, stack, size);
}

void confirm_switch(void* saved, const void** old_stack, size_t* old_size) {
  if (__sanitizer_finish_switch_fiber != nullptr) __sanitizer_finish_switch_fiber(saved, old_stack, old_size);
}

[[noreturn]] void start_on(void* stack, void (*entry)()) {
  static thread_local ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = kStackSize;
  context.uc_link = nullptr;
  makecontext(&context, entry, 0);
  setcontext(&context);
  std::abort();
}

}  // namespace

Fiber::Fiber(std::function<void()> body)
    : body_(std::move(body)),
      stack_(mmap(nullptr, kStackSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0)) {
  if (stack_ == MAP_FAILED) throw std::bad_alloc();
  mprotect(stack_, kGuardSize, PROT_NONE);
}

Fiber::~Fiber() {
  if (__asan_unpoison_memory_region != nullptr) __asan_unpoison_memory_region(stack_, kStackSize);
  munmap(stack_, kStackSize);
}

void Fiber::enter() {
  Fiber* const self = starting;
  confirm_switch(nullptr, &self->outside_stack_, &self->outside_stack_size_);
  self->body_();
  std::abort();
}

void Fiber::resume() {
  void* saved = nullptr;
  if (sigsetjmp(outside_, 0) == 0) {
    announce_switch(&saved, stack_, kStackSize);
    if (std::exchange(started_, true)) siglongjmp(inside_, 1);
    starting = this;
    start_on(stack_, enter);
  }
  confirm_switch(saved, nullptr, nullptr);
}

void Fiber::suspend() {
  void* saved = nullptr;
  if (sigsetjmp(inside_, 0) == 0) {
    announce_switch(&saved, outside_stack_, outside_stack_size_);
    siglongjmp(outside_, 1);
  }
  confirm_switch(saved, &outside_stack_, &outside_stack_size_);
}

}  // namespace ampguard::kernels::emulator
