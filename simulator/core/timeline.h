// Which work is known to come before which. The simulator does work at once, on the thread that queues it, so what
// it checks is not what happened first but what had to: each stream and the host have a vector clock.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "simulator/core/machine.h"

namespace ampguard::simulator {

// For each stream, how much of its work lies behind.
using Clock = std::array<int64_t, size_t{kDevices} * kStreamsPerDevice>;

// One kernel, copy or collective.
struct Work {
  Stream stream;
  int64_t tick = 0;
  const char* name = "";  // lives for ever
};

std::string name_of(const Work& work);

Work queue(Stream stream, const char* name);
// Whether whatever is queued on `stream` from now on comes after `work`.
bool is_behind(const Work& work, Stream stream);
bool host_has_seen_end_of(const Work& work);

// What an event holds when it is recorded on `stream`.
Clock end_of(Stream stream);
Clock end_of_device(int device);
void make_stream_wait(Stream stream, const Clock& clock);

// `call` names what waits. It counts as a wait even if nothing was left to wait for.
void make_host_wait(const Clock& clock, const char* call);
// A wait that CUDA may or may not make, and that therefore orders nothing.
void count_wait(const char* call);
// The devices are as slow as they may be: the first time that the host asks about unseen work, the answer is no.
// A yes after that counts as a wait, unless the host has queued other work in between. `asked_at` is for this function.
bool poll(const Clock& clock, std::optional<uint64_t>& asked_at, const char* call);

// For work that cannot be done at once, because it needs other processes. `try_to_finish` is called until it returns
// true, whenever the host waits for the work or anything touches `memory`.
void defer(const Work& work, const void* memory, std::function<bool()> try_to_finish);
void finish_work_on(const void* memory);

}  // namespace ampguard::simulator
