// The emulator runs GPU code on the CPU, with a fiber for each GPU thread. It is for tests only, and no substitute for
// a GPU run: it knows nothing of streams, of memory order, or of threads that truly run at once.
//
//   emulator::set_schedule({.order = emulator::Order::kShuffled, .seed = 7});
//   emulator::backend().measure(step, {});  // throws emulator::KernelError where a GPU would hang or misbehave
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <stdexcept>

#include "kernels/backend.h"

namespace ampguard::kernels::emulator {

// Returns the CUDA kernels and their launch code, compiled for this emulator.
Backend& backend();

class KernelError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An Order applies to the blocks, to the warps in a block and to the threads in a warp. A warp always runs as far as it
// can before the next one starts, which exposes a missing barrier.
enum class Order { kForward, kReverse, kShuffled };

struct Schedule {
  Order order = Order::kForward;
  uint64_t seed = 0;
};

void set_schedule(const Schedule& schedule);

// Fresh global and shared memory is full of this byte: NaN as any float, and -1 as any integer.
inline constexpr unsigned char kPoison = 0xFF;

// emulated_device.h is built on the functions below.
void run_grid(const char* name, int64_t blocks, int threads, size_t argument_bytes, const std::function<void()>& body);
int thread_index();
int64_t block_index();
void barrier(int line);
uint64_t shuffle_down(uint64_t bits, int distance);
void* shared_memory(size_t bytes);
void check_alignment(const void* address, size_t alignment);

template <class T>
T shuffle_down_value(T value, int distance) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "CUDA shuffles 32 or 64 bits");
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = shuffle_down(bits, distance);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

}  // namespace ampguard::kernels::emulator
