#include "simulator/core/machine.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <stdexcept>
#include <utility>
#include <vector>

#include "simulator/simulator.h"

namespace ampguard::simulator {
namespace {

struct Machine {
  std::recursive_mutex mutex;
  std::array<int, kDevices> streams_handed_out = {};
  std::vector<std::string> findings;
  std::string error;
  bool error_is_known = false;
};

// The machine is never destroyed, because tensors in other static objects are freed at exit.
Machine& machine() {
  static auto* const only = new Machine;
  return *only;
}

std::atomic<int> scopes = 0;
thread_local int this_threads_device = 0;
thread_local std::array<int, kDevices> this_threads_streams = {};

}  // namespace

std::unique_lock<std::recursive_mutex> lock_machine() { return std::unique_lock(machine().mutex); }

bool is_on() { return scopes > 0; }

void switch_on() { ++scopes; }

void switch_off() {
  if (--scopes > 0) return;
  const auto lock = lock_machine();
  machine().error.clear();
  machine().error_is_known = false;
}

std::string name_of(Stream stream) {
  return (stream.index == 0 ? "the default stream" : "stream " + std::to_string(stream.index)) +
         " of cuda:" + std::to_string(stream.device);
}

int current_device() { return this_threads_device; }

void set_current_device(int device) {
  if (device < 0 || device >= kDevices) throw std::runtime_error("CUDA error: invalid device ordinal");
  this_threads_device = device;
}

Stream current_stream(int device) { return {device, this_threads_streams.at(device)}; }

void set_current_stream(Stream stream) { this_threads_streams.at(stream.device) = stream.index; }

Stream stream_from_pool(int device) {
  const auto lock = lock_machine();
  return {device, 1 + (machine().streams_handed_out.at(device)++ % (kStreamsPerDevice - 1))};
}

void report_finding(const std::string& text) {
  const auto lock = lock_machine();
  if (std::ranges::count(machine().findings, text) > 0) return;
  std::fprintf(stderr, "simulator: %s\n", text.c_str());
  machine().findings.push_back(text);
}

std::vector<std::string> take_findings() {
  const auto lock = lock_machine();
  return std::exchange(machine().findings, {});
}

void fail_on_device(const std::string& error) {
  const auto lock = lock_machine();
  if (machine().error.empty()) machine().error = error;
}

void throw_if_device_failed(bool having_waited) {
  const auto lock = lock_machine();
  if (machine().error.empty()) return;
  machine().error_is_known |= having_waited;
  if (machine().error_is_known) throw std::runtime_error("CUDA error: " + machine().error);
}

}  // namespace ampguard::simulator
