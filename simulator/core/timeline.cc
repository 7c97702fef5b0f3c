#include "simulator/core/timeline.h"

#include <algorithm>
#include <chrono>
#include <list>
#include <stdexcept>
#include <thread>
#include <utility>

#include "simulator/core/capture.h"
#include "simulator/core/memory.h"
#include "simulator/simulator.h"

namespace ampguard::simulator {
namespace {

struct Deferred {
  Work work;
  const void* memory = nullptr;
  std::function<bool()> try_to_finish;
};

struct Timeline {
  Clock host = {};
  std::array<Clock, std::tuple_size_v<Clock>> streams = {};
  std::list<Deferred> deferred;  // The oldest comes first.
  int64_t waits = 0;
  std::optional<uint64_t> last_wait_at;
  bool waits_forbidden = false;
};

Timeline& timeline() {
  static auto* const only = new Timeline;
  return *only;
}

void join(Clock& clock, const Clock& other) { std::ranges::transform(clock, other, clock.begin(), std::ranges::max); }

bool includes(const Clock& clock, const Work& work) { return clock[work.stream.number()] >= work.tick; }

uint64_t work_queued_so_far() {
  uint64_t count = 0;
  for (size_t stream = 0; stream < timeline().streams.size(); ++stream) count += timeline().streams[stream][stream];
  return count;
}

// Returns whether all of the chosen work is done afterwards.
bool try_to_finish(const std::function<bool(const Deferred&)>& chosen) {
  std::list<Deferred>& all = timeline().deferred;
  for (auto each = all.begin(); each != all.end();) {
    if (!chosen(*each)) {
      ++each;
    } else if (each->try_to_finish()) {
      each = all.erase(each);
    } else {
      return false;
    }
  }
  return true;
}

void finish(const std::function<bool(const Deferred&)>& chosen) {
  while (!try_to_finish(chosen)) std::this_thread::sleep_for(std::chrono::microseconds(50));
}

}  // namespace

std::string name_of(const Work& work) { return std::string(work.name) + " on " + name_of(work.stream); }

Work queue(Stream stream, const char* name) {
  const auto lock = lock_machine();
  throw_if_device_failed(/*having_waited=*/false);
  if (capture_on(stream) != 0) {
    add_node(name);
    return {.stream = stream, .tick = 0, .name = name};
  }
  return {.stream = stream, .tick = ++timeline().streams[stream.number()][stream.number()], .name = name};
}

bool is_behind(const Work& work, Stream stream) {
  const auto lock = lock_machine();
  return includes(timeline().streams[stream.number()], work) || includes(timeline().host, work);
}

bool host_has_seen_end_of(const Work& work) {
  const auto lock = lock_machine();
  return includes(timeline().host, work);
}

Clock end_of(Stream stream) {
  const auto lock = lock_machine();
  if (capture_on(stream) != 0) end_capture_in_error("waiting for a stream that is being captured");
  return timeline().streams[stream.number()];
}

Clock end_of_device(int device) {
  Clock clock = {};
  for (int index = 0; index < kStreamsPerDevice; ++index) join(clock, end_of({device, index}));
  return clock;
}

void make_stream_wait(Stream stream, const Clock& clock) {
  const auto lock = lock_machine();
  join(timeline().streams[stream.number()], clock);
}

void count_wait(const char* call) {
  const auto lock = lock_machine();
  refuse_during_capture(call);
  if (std::exchange(timeline().last_wait_at, work_queued_so_far()) != work_queued_so_far()) ++timeline().waits;
  if (timeline().waits_forbidden) throw std::runtime_error(std::string(call) + " waits for the device");
}

namespace {

void show_to_host(const Clock& clock) {
  finish([&](const Deferred& each) { return includes(clock, each.work); });
  join(timeline().host, clock);
  release_pinned_memory();
  throw_if_device_failed(/*having_waited=*/true);
}

}  // namespace

void make_host_wait(const Clock& clock, const char* call) {
  const auto lock = lock_machine();
  count_wait(call);
  show_to_host(clock);
}

bool poll(const Clock& clock, std::optional<uint64_t>& asked_at, const char* call) {
  const auto lock = lock_machine();
  refuse_during_capture(call);
  if (std::ranges::equal(clock, timeline().host, std::less_equal())) return true;
  const std::optional<uint64_t> before = std::exchange(asked_at, work_queued_so_far());
  if (!before) return false;
  if (!try_to_finish([&](const Deferred& each) { return includes(clock, each.work); })) return false;
  if (before == asked_at) count_wait(call);
  show_to_host(clock);
  return true;
}

void defer(const Work& work, const void* memory, std::function<bool()> try_to_finish) {
  const auto lock = lock_machine();
  timeline().deferred.push_back({work, memory, std::move(try_to_finish)});
}

void finish_work_on(const void* memory) {
  const auto lock = lock_machine();
  if (!timeline().deferred.empty()) finish([&](const Deferred& each) { return each.memory == memory; });
}

int64_t waits() {
  const auto lock = lock_machine();
  return timeline().waits;
}

int64_t launches() {
  const auto lock = lock_machine();
  return static_cast<int64_t>(work_queued_so_far());
}

void forbid_waits(bool forbid) {
  const auto lock = lock_machine();
  timeline().waits_forbidden = forbid;
}

}  // namespace ampguard::simulator
