#include "kernels/emulator/emulator.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "kernels/emulator/fiber.h"
#include "kernels/gpu/packet.h"

namespace ampguard::kernels::emulator {
namespace {

// These limits of CUDA's hold on every architecture, unless a program opts in to more.
constexpr int kMaxThreads = 1024;
constexpr int64_t kMaxBlocks = INT32_MAX;
constexpr size_t kMaxSharedBytes = size_t{48} * 1024;
constexpr size_t kMaxArgumentBytes = 4096;

enum class State { kRunnable, kAtShuffle, kAtBarrier, kFinished };

struct Thread {
  std::unique_ptr<Fiber> fiber;
  State state = State::kFinished;
  int barrier_line = 0;
  int distance = 0;
  uint64_t offered = 0;
  uint64_t received = 0;
};

struct Machine {
  std::mutex one_launch_at_a_time;
  Order order = Order::kForward;
  std::mt19937_64 random;
  std::array<Thread, kMaxThreads> threads;
  alignas(16) std::array<unsigned char, kMaxSharedBytes> shared{};
  size_t shared_in_use = 0;
  const std::function<void()>* body = nullptr;
  int64_t block = 0;
  int thread = 0;
  std::string error;  // A fiber leaves its error here, because an exception cannot leave a fiber.
};

Machine machine;

Thread& running() { return machine.threads[machine.thread]; }

void pause_as(State state) {
  running().state = state;
  running().fiber->suspend();
}

// Fibers are kept from launch to launch, as making one costs more than most kernels' threads do.
void run_bodies_forever() {
  for (;;) {
    try {
      (*machine.body)();
    } catch (const std::exception& error) {
      machine.error = "thread " + std::to_string(machine.thread) + " " + error.what();
    }
    pause_as(State::kFinished);
  }
}

std::vector<int> in_order(int64_t count) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (machine.order == Order::kReverse) std::ranges::reverse(indices);
  if (machine.order == Order::kShuffled) std::ranges::shuffle(indices, machine.random);
  return indices;
}

// Returns when each of the warp's threads has finished or waits at a barrier.
void run_warp(int first, int size) {
  const std::span<Thread> warp(&machine.threads[first], size);
  const std::vector<int> lanes = in_order(size);
  for (;;) {
    for (const int lane : lanes) {
      if (warp[lane].state != State::kRunnable) continue;
      machine.thread = first + lane;
      warp[lane].fiber->resume();
      if (!machine.error.empty()) throw KernelError(machine.error);
    }
    const auto shuffling = std::ranges::count(warp, State::kAtShuffle, &Thread::state);
    if (shuffling == 0) return;
    if (shuffling != kWarpSize) {
      throw KernelError("only " + std::to_string(shuffling) + " threads of a warp reach a shuffle that names all 32");
    }
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const int source = lane + warp[lane].distance;
      warp[lane].received = warp[source < kWarpSize ? source : lane].offered;
      warp[lane].state = State::kRunnable;
    }
  }
}

void run_block(int size) {
  const std::span<Thread> block(machine.threads.data(), size);
  machine.shared_in_use = 0;
  for (;;) {
    for (Thread& thread : block) thread.state = State::kRunnable;
    for (const int warp : in_order((size + kWarpSize - 1) / kWarpSize)) {
      run_warp(warp * kWarpSize, std::min(kWarpSize, size - (warp * kWarpSize)));
    }
    const auto waiting = std::ranges::find(block, State::kAtBarrier, &Thread::state);
    if (waiting == block.end()) return;
    const auto there = std::ranges::count_if(block, [&](const Thread& thread) {
      return thread.state == State::kAtBarrier && thread.barrier_line == waiting->barrier_line;
    });
    if (there != size) {
      throw KernelError("only " + std::to_string(there) + " of " + std::to_string(size) +
                        " threads reach the barrier on line " + std::to_string(waiting->barrier_line));
    }
  }
}

void check_limit(const char* what, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return;
  throw KernelError("asks for " + std::to_string(value) + " " + what + ", and CUDA allows " + std::to_string(least) +
                    " to " + std::to_string(most));
}

}  // namespace

void set_schedule(const Schedule& schedule) {
  const std::scoped_lock lock(machine.one_launch_at_a_time);
  machine.order = schedule.order;
  machine.random.seed(schedule.seed);
}

void run_grid(const char* name, int64_t blocks, int threads, size_t argument_bytes, const std::function<void()>& body) {
  const std::scoped_lock lock(machine.one_launch_at_a_time);
  machine.body = &body;
  machine.block = 0;
  try {
    check_limit("blocks", blocks, 1, kMaxBlocks);
    check_limit("threads a block", threads, 1, kMaxThreads);
    check_limit("bytes of arguments", static_cast<int64_t>(argument_bytes), 0, kMaxArgumentBytes);
    for (Thread& thread : std::span(machine.threads).first(threads)) {
      if (!thread.fiber) thread.fiber = std::make_unique<Fiber>(run_bodies_forever);
    }
    for (const int block : in_order(blocks)) {
      machine.block = block;
      run_block(threads);
    }
  } catch (const KernelError& error) {
    // Some fibers are stuck inside the kernel.
    for (Thread& thread : machine.threads) thread = {};
    machine.error.clear();
    throw KernelError(std::string("kernel ") + name + ", block " + std::to_string(machine.block) + ": " + error.what());
  }
}

int thread_index() { return machine.thread; }

int64_t block_index() { return machine.block; }

void barrier(int line) {
  running().barrier_line = line;
  pause_as(State::kAtBarrier);
}

uint64_t shuffle_down(uint64_t bits, int distance) {
  running().offered = bits;
  running().distance = distance;
  pause_as(State::kAtShuffle);
  return running().received;
}

void* shared_memory(size_t bytes) {
  if (bytes > machine.shared_in_use) {
    check_limit("bytes of shared memory", static_cast<int64_t>(bytes), 0, kMaxSharedBytes);
    std::memset(machine.shared.data() + machine.shared_in_use, kPoison, bytes - machine.shared_in_use);
    machine.shared_in_use = bytes;
  }
  return machine.shared.data();
}

void check_alignment(const void* address, size_t alignment) {
  if (reinterpret_cast<uintptr_t>(address) % alignment != 0) {
    throw KernelError("makes a misaligned " + std::to_string(alignment) + "-byte access");
  }
}

}  // namespace ampguard::kernels::emulator
