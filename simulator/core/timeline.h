// The timeline knows which work must come before which. The simulator does work at once, on the thread that queues it,
// so it checks the guaranteed order and not the actual one. Each stream and the host have a vector clock for that.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "simulator/core/machine.h"

namespace ampguard::simulator {

// A Clock says for each stream how much of its work is known to be done.
using Clock = std::array<int64_t, size_t{kDevices} * kStreamsPerDevice>;

// A Work is one kernel, copy or collective.
struct Work {
  Stream stream;
  int64_t tick = 0;
  const char* name = "";  // The name must never be freed.
};

std::string name_of(const Work& work);

Work queue(Stream stream, const char* name);
// Returns whether all that is queued on `stream` from here on comes after `work`.
bool is_behind(const Work& work, Stream stream);
bool host_has_seen_end_of(const Work& work);

// Returns what an event holds when it is recorded on `stream`.
Clock end_of(Stream stream);
Clock end_of_device(int device);
void make_stream_wait(Stream stream, const Clock& clock);

// `call` names the function that waits. The call counts as a wait even if nothing was left to wait for.
void make_host_wait(const Clock& clock, const char* call);
// Counts a wait that CUDA may or may not make, and that therefore orders nothing.
void count_wait(const char* call);
// The devices are as slow as they may be: the first poll of unseen work returns false. A later poll that returns true
// counts as a wait, unless the host has queued other work in between. poll() keeps its own state in `asked_at`.
bool poll(const Clock& clock, std::optional<uint64_t>& asked_at, const char* call);

// Defers work that cannot be done at once, because it needs other processes. Whenever the host waits for the work or
// anything touches `memory`, `try_to_finish` is called until it returns true.
void defer(const Work& work, const void* memory, std::function<bool()> try_to_finish);
void finish_work_on(const void* memory);

}  // namespace ampguard::simulator
