#include "kernels/narrow_float.h"

#include <gtest/gtest.h>

#include <cmath>

#include "kernels/testing/rig.h"

namespace ampguard::kernels {
namespace {

using testing::rounded_to;

TEST(NarrowFloat, WidensKnownValues) {
  EXPECT_EQ(from_fp16(0x3C00), 1);
  EXPECT_EQ(from_fp16(0x7BFF), 65504);
  EXPECT_EQ(from_fp16(0x8001), -0x1p-24F);
  EXPECT_EQ(from_fp16(0xFC00), -INFINITY);
  EXPECT_EQ(from_bf16(0xC040), -3);
  EXPECT_EQ(to_fp16(65519.99F), 0x7BFF);
  EXPECT_EQ(to_fp16(65520), 0x7C00);
}

TEST(NarrowFloat, RoundsEveryValueAndEveryTieToNearestEven) {
  for (const DType type : {DType::kFloat16, DType::kBFloat16}) {
    for (uint32_t bits = 0; bits < 0xFFFF; ++bits) {
      const float value = widen(bits, type);
      if (std::isnan(value)) {
        ASSERT_TRUE(std::isnan(widen(narrow(value, type), type))) << bits;
        continue;
      }
      ASSERT_EQ(narrow(value, type), bits);
      const auto tie = static_cast<float>((static_cast<double>(value) + widen(bits + 1, type)) / 2);
      if (!std::isfinite(tie)) continue;
      for (const float near : {std::nextafter(tie, -INFINITY), tie, std::nextafter(tie, INFINITY)}) {
        ASSERT_EQ(widen(narrow(near, type), type), rounded_to(type, near)) << bits;
      }
    }
  }
}

}  // namespace
}  // namespace ampguard::kernels
