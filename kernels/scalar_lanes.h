// ScalarLanes works on one element at a time. update_rule.inc asks this interface of every kind of lanes.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/ieee.h"
#include "kernels/narrow_float.h"
#include "kernels/portability.h"
#include "kernels/step.h"

namespace ampguard::kernels {

struct ScalarLanes {
  using Value = float;
  using Bits = uint32_t;

  static AMPGUARD_ANYWHERE Value splat(float value) { return value; }
  static AMPGUARD_ANYWHERE Value load(const float* from) { return *from; }
  static AMPGUARD_ANYWHERE void store(float* to, Value value) { *to = value; }
  static AMPGUARD_ANYWHERE Value load_narrow(const uint16_t* from, DType type) { return widen(*from, type); }
  static AMPGUARD_ANYWHERE void store_narrow(uint16_t* to, DType type, Value value) { *to = narrow(value, type); }
  static AMPGUARD_ANYWHERE Value round_to(DType type, Value value) { return widen(narrow(value, type), type); }

  static AMPGUARD_ANYWHERE Value sqrt(Value value) { return sqrtf(value); }
  static AMPGUARD_ANYWHERE Value max(Value a, Value b) { return a > b ? a : b; }
  static AMPGUARD_ANYWHERE Value min(Value a, Value b) { return a < b ? a : b; }
  static AMPGUARD_ANYWHERE Value if_equal(Value a, Value b, Value then, Value otherwise) {
    return a == b ? then : otherwise;
  }

  // Compact state is worked on as bits. Those of lane i of count_from() are `first` + i.
  static AMPGUARD_ANYWHERE Bits splat_bits(uint32_t bits) { return bits; }
  static AMPGUARD_ANYWHERE Bits count_from(uint32_t first) { return first; }
  static AMPGUARD_ANYWHERE Bits to_bits(Value value) { return bits_of(value); }
  static AMPGUARD_ANYWHERE Value from_bits(Bits bits) { return float_of(bits); }
  static AMPGUARD_ANYWHERE Bits high_half(Bits bits) { return bits >> 16; }
  static AMPGUARD_ANYWHERE Bits load_signed_half(const uint16_t* from) { return static_cast<int16_t>(*from); }
  static AMPGUARD_ANYWHERE void store_low_half(uint16_t* to, Bits bits) { *to = static_cast<uint16_t>(bits); }
  static AMPGUARD_ANYWHERE void store_high_half(uint16_t* to, Bits bits) { store_low_half(to, high_half(bits)); }
};

inline constexpr float kLargestFloat = 0x1.fffffep127F;
inline constexpr float kLargestBFloat16 = 0x1.fep127F;

// The comparison is false for NaN too, and it compiles for a GPU as well as for the host.
AMPGUARD_ANYWHERE bool is_finite(float value) { return fabsf(value) <= kLargestFloat; }

// Squares are summed in double, so that finite gradients of any size have a finite norm.
AMPGUARD_ANYWHERE void add_element(Partial& partial, float unscaled) {
  partial.sum_of_squares += static_cast<double>(unscaled) * static_cast<double>(unscaled);
  partial.non_finite += is_finite(unscaled) ? 0 : 1;
}

}  // namespace ampguard::kernels
