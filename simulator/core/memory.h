// This header has device memory and pinned memory, and the rules on who may touch them when. Accesses are tracked for
// each allocation as a whole, so two streams that work on different parts of one count as racing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "simulator/core/timeline.h"

namespace ampguard::simulator {

// Allocates as LibTorch's caching allocator would in the worst case: the result counts as reusing all memory that has
// been freed on `stream`. The memory is full of NaN. For 0 bytes the result is null.
void* allocate_on(Stream stream, size_t bytes);
void* allocate_pinned(size_t bytes);
void release(void* memory);
// As in LibTorch, this throws after a device-side assert if a copy has used the memory.
void release_pinned(void* memory);
// The allocation will not be handed out again until `stream` has done what it had been given when it was freed.
void record_stream(const void* address, Stream stream);

struct Allocation {
  std::optional<int> device;  // Pinned memory has no device.
  const char* begin = nullptr;
  size_t bytes = 0;
  uint64_t serial = 0;  // The serial number tells this allocation from a later one at the same address.
};

// Returns nothing for ordinary host memory, and for memory that has been freed.
std::optional<Allocation> allocation_at(const void* address);

enum class Use : uint8_t { kRead, kWrite };

// Notes that `work` uses the allocation at `address`, and makes a finding if that is a race. Gives the address at
// which to do so. Ordinary host memory is not tracked.
void* touch(const Work& work, const void* address, Use use);

// Runs code that follows device pointers by itself, and tracks what it really reads and writes.
void run_as_kernel(const Work& work, const std::function<void()>& kernel);

// Gives the host back the pinned memory whose copies it has seen end.
void release_pinned_memory();

}  // namespace ampguard::simulator
