// PackedLanes gives each thread eight elements, so that fp32 and narrow arrays alike move in 16-byte accesses.
#pragma once

#include <cstdint>

#include "kernels/chunk_work.h"
#include "kernels/gpu/device.h"
#include "kernels/gpu/packet.h"
#include "kernels/scalar_lanes.h"

namespace ampguard::kernels::gpu {

inline constexpr int kPackSize = 8;

template <class T>
struct PackOf {
  T items[kPackSize];
};
using Pack = PackOf<float>;

AMPGUARD_ANYWHERE uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// Returns where whole packs end and single elements take over. A view that is not aligned to 16 bytes has no packs.
AMPGUARD_ANYWHERE int64_t end_of_packs(Span span, uintptr_t addresses, int64_t pack_size = kPackSize) {
  return addresses % 16 == 0 ? span.end - ((span.end - span.begin) % pack_size) : span.begin;
}

// The loops over a pack have a fixed length, so the compiler unrolls them and the pack lives in registers.
template <class T = float, class Make>
AMPGUARD_ANYWHERE PackOf<T> make_pack(const Make& make) {
  PackOf<T> pack;
  for (int i = 0; i < kPackSize; ++i) pack.items[i] = make(i);
  return pack;
}

template <class T>
AMPGUARD_ANYWHERE PackOf<T> operator+(const PackOf<T>& a, const PackOf<T>& b) {
  return make_pack<T>([&](int i) { return a.items[i] + b.items[i]; });
}
AMPGUARD_ANYWHERE Pack operator-(const Pack& a, const Pack& b) {
  return make_pack([&](int i) { return a.items[i] - b.items[i]; });
}
template <class T>
AMPGUARD_ANYWHERE PackOf<T> operator*(const PackOf<T>& a, const PackOf<T>& b) {
  return make_pack<T>([&](int i) { return a.items[i] * b.items[i]; });
}
AMPGUARD_ANYWHERE Pack operator/(const Pack& a, const Pack& b) {
  return make_pack([&](int i) { return a.items[i] / b.items[i]; });
}
AMPGUARD_ANYWHERE PackOf<uint32_t> operator^(const PackOf<uint32_t>& a, const PackOf<uint32_t>& b) {
  return make_pack<uint32_t>([&](int i) { return a.items[i] ^ b.items[i]; });
}
AMPGUARD_ANYWHERE PackOf<uint32_t> operator&(const PackOf<uint32_t>& a, const PackOf<uint32_t>& b) {
  return make_pack<uint32_t>([&](int i) { return a.items[i] & b.items[i]; });
}

struct PackedLanes {
  using Value = Pack;
  using Bits = PackOf<uint32_t>;

  static AMPGUARD_ANYWHERE Pack splat(float value) {
    return make_pack([&](int /*i*/) { return value; });
  }
  static AMPGUARD_ANYWHERE Pack load(const float* from) {
    const Packet<float> low = device::load_packet(from);
    const Packet<float> high = device::load_packet(from + 4);
    return make_pack([&](int i) { return i < 4 ? low.items[i % 4] : high.items[i % 4]; });
  }
  static AMPGUARD_ANYWHERE void store(float* to, const Pack& pack) {
    device::store_packet(to, Packet<float>{{pack.items[0], pack.items[1], pack.items[2], pack.items[3]}});
    device::store_packet(to + 4, Packet<float>{{pack.items[4], pack.items[5], pack.items[6], pack.items[7]}});
  }
  static AMPGUARD_ANYWHERE Pack load_narrow(const uint16_t* from, DType type) {
    const Packet<uint16_t> bits = device::load_packet(from);
    return make_pack([&](int i) { return widen(bits.items[i], type); });
  }
  static AMPGUARD_ANYWHERE void store_narrow(uint16_t* to, DType type, const Pack& pack) {
    Packet<uint16_t> bits;
    for (int i = 0; i < kPackSize; ++i) bits.items[i] = narrow(pack.items[i], type);
    device::store_packet(to, bits);
  }
  static AMPGUARD_ANYWHERE Pack round_to(DType type, const Pack& pack) {
    return make_pack([&](int i) { return ScalarLanes::round_to(type, pack.items[i]); });
  }

  static AMPGUARD_ANYWHERE Pack sqrt(const Pack& pack) {
    return make_pack([&](int i) { return ScalarLanes::sqrt(pack.items[i]); });
  }
  static AMPGUARD_ANYWHERE Pack max(const Pack& a, const Pack& b) {
    return make_pack([&](int i) { return ScalarLanes::max(a.items[i], b.items[i]); });
  }
  static AMPGUARD_ANYWHERE Pack min(const Pack& a, const Pack& b) {
    return make_pack([&](int i) { return ScalarLanes::min(a.items[i], b.items[i]); });
  }
  static AMPGUARD_ANYWHERE Pack if_equal(const Pack& a, const Pack& b, const Pack& then, const Pack& otherwise) {
    return make_pack(
        [&](int i) { return ScalarLanes::if_equal(a.items[i], b.items[i], then.items[i], otherwise.items[i]); });
  }

  static AMPGUARD_ANYWHERE Bits splat_bits(uint32_t bits) {
    return make_pack<uint32_t>([&](int /*i*/) { return bits; });
  }
  static AMPGUARD_ANYWHERE Bits count_from(uint32_t first) {
    return make_pack<uint32_t>([&](int i) { return first + static_cast<uint32_t>(i); });
  }
  static AMPGUARD_ANYWHERE Bits to_bits(const Pack& pack) {
    return make_pack<uint32_t>([&](int i) { return bits_of(pack.items[i]); });
  }
  static AMPGUARD_ANYWHERE Pack from_bits(const Bits& bits) {
    return make_pack([&](int i) { return float_of(bits.items[i]); });
  }
  static AMPGUARD_ANYWHERE Bits high_half(const Bits& bits) {
    return make_pack<uint32_t>([&](int i) { return ScalarLanes::high_half(bits.items[i]); });
  }
  static AMPGUARD_ANYWHERE Bits load_signed_half(const uint16_t* from) {
    const Packet<uint16_t> halves = device::load_packet(from);
    return make_pack<uint32_t>([&](int i) { return ScalarLanes::load_signed_half(&halves.items[i]); });
  }
  static AMPGUARD_ANYWHERE void store_low_half(uint16_t* to, const Bits& bits) {
    Packet<uint16_t> halves;
    for (int i = 0; i < kPackSize; ++i) ScalarLanes::store_low_half(&halves.items[i], bits.items[i]);
    device::store_packet(to, halves);
  }
  static AMPGUARD_ANYWHERE void store_high_half(uint16_t* to, const Bits& bits) { store_low_half(to, high_half(bits)); }
};

}  // namespace ampguard::kernels::gpu
