// These functions convert between fp32 and the bits of fp16 and bf16. Narrowing rounds to nearest, ties to even. The
// host side is written out because the CPU build has neither CUDA's headers nor LibTorch's.
#pragma once

#include <bit>
#include <cstdint>

#include "kernels/portability.h"
#include "kernels/step.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace ampguard::kernels {

#ifdef __CUDA_ARCH__

AMPGUARD_ANYWHERE float from_fp16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
AMPGUARD_ANYWHERE float from_bf16(uint16_t bits) { return __bfloat162float(__ushort_as_bfloat16(bits)); }
AMPGUARD_ANYWHERE uint16_t to_fp16(float value) { return __half_as_ushort(__float2half_rn(value)); }
AMPGUARD_ANYWHERE uint16_t to_bf16(float value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }

AMPGUARD_ANYWHERE uint32_t bits_of(float value) { return __float_as_uint(value); }
AMPGUARD_ANYWHERE float float_of(uint32_t bits) { return __uint_as_float(bits); }

#else

AMPGUARD_ANYWHERE uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
AMPGUARD_ANYWHERE float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

AMPGUARD_ANYWHERE float from_fp16(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t magnitude = bits & 0x7FFFU;
  if (magnitude >= 0x7C00U) return std::bit_cast<float>(sign | 0x7F800000U | (magnitude << 13));
  if (magnitude >= 0x0400U) return std::bit_cast<float>(sign | ((magnitude << 13) + (112U << 23)));
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
}

AMPGUARD_ANYWHERE float from_bf16(uint16_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16); }

AMPGUARD_ANYWHERE uint16_t to_fp16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = (bits >> 16) & 0x8000U;
  const uint32_t magnitude = bits & 0x7FFFFFFFU;
  if (magnitude > 0x7F800000U) return sign | 0x7E00U;
  if (magnitude >= 0x477FF000U) return sign | 0x7C00U;  // 65520 is the first value that rounds to infinity.
  if (magnitude < 0x38800000U) {
    // Floats just above 0.5 are 2^-24 apart, as fp16's subnormals are, so the addition does the rounding.
    return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000U);
  }
  return sign | ((magnitude - (112U << 23) + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13);
}

AMPGUARD_ANYWHERE uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return (bits >> 16) | 0x40U;
  return (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
}

#endif

AMPGUARD_ANYWHERE float widen(uint16_t bits, DType type) {
  return type == DType::kFloat16 ? from_fp16(bits) : from_bf16(bits);
}

AMPGUARD_ANYWHERE uint16_t narrow(float value, DType type) {
  return type == DType::kFloat16 ? to_fp16(value) : to_bf16(value);
}

}  // namespace ampguard::kernels
