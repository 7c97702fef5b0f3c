#include "simulator/core/memory.h"

#include <algorithm>
#include <bitset>
#include <cstring>
#include <exception>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "kernels/emulator/emulator.h"
#include "simulator/core/arena.h"
#include "simulator/core/capture.h"

namespace ampguard::simulator {
namespace {

struct Access {
  Work work;
  Use use = Use::kRead;
  bool by_earlier_owner = false;
};

struct Block {
  Pages pages;
  size_t bytes = 0;
  uint64_t serial = 0;
  std::optional<Stream> home = std::nullopt;  // Pinned memory has no stream.
  std::vector<Access> accesses = {};          // These are the last write, and each stream's last read since.
  std::bitset<std::tuple_size_v<Clock>> recorded_streams = {};
  Openness openness = Openness::kClosed;
  bool was_used_by_a_stream = false;
};

struct Memory {
  std::map<const char*, Block> blocks;
  // Each stream's pool remembers what other streams may still be doing in the memory that has gone back to it.
  std::array<std::vector<Access>, std::tuple_size_v<Clock>> in_freed_memory;
  std::set<Block*> pinned_and_busy;
  std::vector<Block*> opened_for_kernel;
  uint64_t allocations = 0;
};

bool on_page_fault(const void* address);

Memory& memory() {
  static auto* const only = (handle_page_faults_with(on_page_fault), new Memory);
  return *only;
}

thread_local const Work* running_kernel = nullptr;

Block* block_at(const void* address) {
  const auto* byte = static_cast<const char*>(address);
  auto found = memory().blocks.upper_bound(byte);
  if (!is_in_arena(address) || found == memory().blocks.begin()) return nullptr;
  Block& block = (--found)->second;
  return byte < block.pages.begin + block.pages.bytes ? &block : nullptr;
}

std::string name_of(const Block& block) {
  return std::to_string(block.bytes) + " bytes of " +
         (block.home ? "memory of cuda:" + std::to_string(block.home->device) : "pinned memory");
}

std::string name_of(const Access& access) {
  return (access.use == Use::kWrite ? "a write by " : "a read by ") + name_of(access.work);
}

void open(Block& block, Openness openness) {
  if (std::exchange(block.openness, openness) != openness) set_openness(block.pages, openness);
}

// The host may read pinned memory while a copy reads it, and may do nothing while one writes it.
Openness openness_to_host(const Block& block) {
  if (block.home) return Openness::kClosed;
  if (block.accesses.empty()) return Openness::kWritable;
  return std::ranges::count(block.accesses, Use::kWrite, &Access::use) > 0 ? Openness::kClosed : Openness::kReadable;
}

void note(Block& block, const Access& access) {
  finish_work_on(block.pages.begin);
  for (const Access& earlier : block.accesses) {
    const bool conflicts = access.use == Use::kWrite || earlier.use == Use::kWrite;
    if (!conflicts || is_behind(earlier.work, access.work.stream)) continue;
    report_finding(earlier.by_earlier_owner
                       ? "memory is reused too early: " + name_of(access) + " may meet " + name_of(earlier) +
                             ", whose memory was freed with no wait and no record_stream"
                       : "a race on " + name_of(block) + ": " + name_of(access) + " is not ordered after " +
                             name_of(earlier));
  }
  std::erase_if(block.accesses, [&](const Access& earlier) {
    return access.use == Use::kWrite || (earlier.use == Use::kRead && earlier.work.stream == access.work.stream);
  });
  block.accesses.push_back(access);
  block.was_used_by_a_stream = true;
  if (!block.home) memory().pinned_and_busy.insert(&block);
}

// A first page fault is taken for a read, and a second in the same memory can only be a write.
void on_page_fault_in_kernel(Block& block) {
  const bool first = block.openness == Openness::kClosed;
  if (block.home && block.home->device != running_kernel->stream.device) {
    report_finding(name_of(*running_kernel) + " touches " + name_of(block));
  }
  note(block, {*running_kernel, first ? Use::kRead : Use::kWrite});
  open(block, first ? Openness::kReadable : Openness::kWritable);
  memory().opened_for_kernel.push_back(&block);
}

void on_hosts_fault_in_pinned(Block& block) {
  if (!block.accesses.empty()) {
    report_finding(std::string(block.openness == Openness::kClosed ? "an access" : "a write") + " by host code to " +
                   name_of(block) + " has not waited for " + name_of(block.accesses.back()));
  }
  block.accesses.clear();
  open(block, Openness::kWritable);
}

// This runs in a signal handler, but a plain load or store raised the signal, so it may lock and allocate.
bool on_page_fault(const void* address) {
  const auto lock = lock_machine();
  Block* const block = block_at(address);
  if (block != nullptr && running_kernel != nullptr) {
    on_page_fault_in_kernel(*block);
  } else if (block != nullptr && !block->home) {
    on_hosts_fault_in_pinned(*block);
  } else {
    report_finding((running_kernel != nullptr ? name_of(*running_kernel) : "host code") + " touches " +
                   (block != nullptr ? name_of(*block) : "device memory that has been freed") +
                   (block != nullptr && !block->accesses.empty() ? ", after " + name_of(block->accesses.back()) : ""));
    return false;
  }
  return true;
}

Block& allocate(size_t bytes, std::optional<Stream> home) {
  const Pages pages = take_pages(bytes);
  std::memset(behind(pages.begin), kernels::emulator::kPoison, bytes);
  Block& block =
      memory().blocks[pages.begin] = {.pages = pages, .bytes = bytes, .serial = ++memory().allocations, .home = home};
  open(block, openness_to_host(block));
  return block;
}

void leave_to_next_owner(const Block& block) {
  std::vector<Access>& left = memory().in_freed_memory[block.home->number()];
  for (const Access& access : block.accesses) {
    if (block.recorded_streams[access.work.stream.number()] || is_behind(access.work, *block.home)) continue;
    const auto same = std::ranges::find(left, access.work.stream, [](const Access& each) { return each.work.stream; });
    if (same != left.end() && same->work.tick >= access.work.tick) continue;
    (same != left.end() ? *same : left.emplace_back()) = {access.work, access.use, /*by_earlier_owner=*/true};
  }
}

}  // namespace

void* allocate_on(Stream stream, size_t bytes) {
  if (bytes == 0) return nullptr;
  const auto lock = lock_machine();
  std::vector<Access>& left = memory().in_freed_memory[stream.number()];
  std::erase_if(left, [&](const Access& access) { return is_behind(access.work, stream); });
  Block& block = allocate(bytes, stream);
  block.accesses = left;
  if (capture_on(stream) != 0) add_to_pool(block.pages.begin);
  return block.pages.begin;
}

void* allocate_pinned(size_t bytes) {
  const auto lock = lock_machine();
  refuse_during_capture("allocating pinned memory");
  return bytes == 0 ? nullptr : allocate(bytes, std::nullopt).pages.begin;
}

void release(void* memory_to_free) {
  const auto lock = lock_machine();
  Block* const block = block_at(memory_to_free);
  if (block == nullptr || stays_in_pool(memory_to_free)) return;
  finish_work_on(block->pages.begin);
  // LibTorch's pinned allocator itself holds a block back until its copies are done.
  if (block->home) leave_to_next_owner(*block);
  memory().pinned_and_busy.erase(block);
  open(*block, Openness::kClosed);
  give_back(block->pages);
  memory().blocks.erase(static_cast<const char*>(memory_to_free));
}

void release_pinned(void* memory_to_free) {
  const auto lock = lock_machine();
  const Block* const block = block_at(memory_to_free);
  const bool records_an_event = block != nullptr && block->was_used_by_a_stream;
  release(memory_to_free);
  // A GPU may have reached the assert by now, whether or not the host has waited.
  if (records_an_event) throw_if_device_failed(/*having_waited=*/true);
}

void record_stream(const void* address, Stream stream) {
  const auto lock = lock_machine();
  if (Block* block = block_at(address)) block->recorded_streams.set(stream.number());
}

std::optional<Allocation> allocation_at(const void* address) {
  const auto lock = lock_machine();
  const Block* const block = block_at(address);
  if (block == nullptr) return std::nullopt;
  return Allocation{.device = block->home ? std::optional(block->home->device) : std::nullopt,
                    .begin = block->pages.begin,
                    .bytes = block->bytes,
                    .serial = block->serial};
}

void* touch(const Work& work, const void* address, Use use) {
  const auto lock = lock_machine();
  if (Block* block = block_at(address); block != nullptr && capture_on(work.stream) != 0) {
    add_touch(address, use);
  } else if (block != nullptr) {
    note(*block, {work, use});
    open(*block, openness_to_host(*block));
  } else if (is_in_arena(address)) {
    report_finding(name_of(work) + " touches device memory that has been freed");
  }
  return behind(address);
}

void run_as_kernel(const Work& work, const std::function<void()>& kernel) {
  const auto lock = lock_machine();
  running_kernel = &work;
  std::exception_ptr error;
  try {
    kernel();
  } catch (...) {
    error = std::current_exception();
  }
  running_kernel = nullptr;
  for (Block* block : std::exchange(memory().opened_for_kernel, {})) open(*block, openness_to_host(*block));
  if (error) std::rethrow_exception(error);
}

void release_pinned_memory() {
  const auto lock = lock_machine();
  std::erase_if(memory().pinned_and_busy, [](Block* block) {
    std::erase_if(block->accesses, [](const Access& access) { return host_has_seen_end_of(access.work); });
    open(*block, openness_to_host(*block));
    return block->accesses.empty();
  });
}

}  // namespace ampguard::simulator
