// This is the emulated side of gpu/device.h.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <new>

#include "kernels/emulator/emulator.h"
#include "kernels/gpu/packet.h"

#define AMPGUARD_KERNEL(threads) inline void
#define AMPGUARD_ONE_BLOCK_KERNEL(threads) inline void
#define AMPGUARD_DEVICE inline
#define AMPGUARD_DEVICE_NAMESPACE on_emulator

namespace ampguard::kernels::device {
inline namespace on_emulator {

using emulator::block_index;
using emulator::thread_index;

// The line number tells two barriers apart, because it is an error for threads to wait at different ones.
inline void sync_block(int line = __builtin_LINE()) { emulator::barrier(line); }

template <class T>
T shuffle_down(T value, int distance) {
  return emulator::shuffle_down_value(value, distance);
}

// A plain addition is atomic here, because fibers switch only at barriers and shuffles.
inline void atomic_add(uint64_t* total, uint64_t term) { *total += term; }

template <class T>
T& shared() {
  return *static_cast<T*>(emulator::shared_memory(sizeof(T)));
}

template <class T>
Packet<T> load_packet(const T* from) {
  emulator::check_alignment(from, sizeof(Packet<T>));
  Packet<T> packet;
  std::memcpy(&packet, from, sizeof(packet));
  return packet;
}

template <class T>
void store_packet(T* to, const Packet<T>& packet) {
  emulator::check_alignment(to, sizeof(packet));
  std::memcpy(to, &packet, sizeof(packet));
}

template <class Argument>
void launch(const char* name, void (*kernel)(Argument), int64_t blocks, int threads, void* /*stream*/,
            Argument argument) {
  emulator::run_grid(name, blocks, threads, sizeof(Argument), [&] { kernel(argument); });
}

inline constexpr std::align_val_t kMallocAlignment{256};

inline void* allocate(size_t bytes) {
  return std::memset(::operator new(bytes, kMallocAlignment), emulator::kPoison, bytes);
}

inline void release(void* memory) { ::operator delete(memory, kMallocAlignment); }

inline void copy_and_wait(void* to, const void* from, size_t bytes, void* /*stream*/) { std::memcpy(to, from, bytes); }

inline uint64_t capture_on(void* /*stream*/) { return 0; }

inline void give_to_capture(const std::shared_ptr<void>& /*token*/, void* /*stream*/) {}

inline void beside_capture(const std::function<void()>& work) { work(); }

}  // namespace on_emulator
}  // namespace ampguard::kernels::device
