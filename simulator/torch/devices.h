// This header gives LibTorch's core what it asks of a device: guards, streams, events, allocators and hooks.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include "simulator/core/machine.h"

namespace ampguard::simulator {

// Call this before LibTorch first asks about CUDA, because LibTorch caches what it finds.
void register_devices();

// Allocates on the current stream of the current device.
c10::Allocator& device_allocator();

inline Stream stream_of(const c10::Stream& stream) { return {stream.device_index(), static_cast<int>(stream.id())}; }

// A device without an index stands for the current device.
inline int index_of(c10::Device device) { return device.has_index() ? device.index() : current_device(); }

inline c10::Device cuda_device(int index) { return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)}; }

}  // namespace ampguard::simulator
