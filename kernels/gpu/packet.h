#pragma once

#include <cstdint>

namespace ampguard::kernels {

inline constexpr int kWarpSize = 32;

// A Packet is the widest access that a GPU thread can make: four floats, or eight narrow ones.
template <class T>
struct alignas(16) Packet {
  T items[16 / sizeof(T)];
};

}  // namespace ampguard::kernels
