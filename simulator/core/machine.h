// All parts of the simulator share one lock, the devices and their streams, the findings, and CUDA's sticky error.
#pragma once

#include <mutex>
#include <string>

namespace ampguard::simulator {

inline constexpr int kDevices = 2;
inline constexpr int kStreamsPerDevice = 16;

// Each function of core/ takes this lock. Hold it to make several calls one step.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock_machine();

// Returns whether a Scope exists.
bool is_on();
void switch_on();
// Switching off the last Scope also clears the sticky error, as a new process would.
void switch_off();

struct Stream {
  int device = 0;
  int index = 0;  // Stream 0 is the default stream, and the others do not wait for it.

  int number() const { return (device * kStreamsPerDevice) + index; }
  static Stream numbered(int number) { return {number / kStreamsPerDevice, number % kStreamsPerDevice}; }
  bool operator==(const Stream&) const = default;
};

std::string name_of(Stream stream);

// Each thread has its own current device and streams.
int current_device();
void set_current_device(int device);
Stream current_stream(int device);
void set_current_stream(Stream stream);

Stream stream_from_pool(int device);

void report_finding(const std::string& text);

// Notes that a kernel has failed. The host learns of it when it next waits, and from then on every call throws.
void fail_on_device(const std::string& error);
void throw_if_device_failed(bool having_waited);

}  // namespace ampguard::simulator
