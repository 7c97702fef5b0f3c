#include "kernels/apply.h"

#include <gmock/gmock.h>

#include <cmath>
#include <map>
#include <numeric>

#include "kernels/testing/backends.h"
#include "kernels/testing/rig.h"

namespace ampguard::testing {
namespace {

using kernels::ApplyKind;
using kernels::ApplyOp;
using kernels::DType;

class Apply : public OnEachBackend {
 protected:
  static void run(DeviceMemory& memory, const std::vector<ApplyOp>& ops, double factor,
                  const float* device_factor = nullptr) {
    const std::vector<kernels::Chunk> chunks = kernels::make_chunks(ops);
    backend().apply({.ops = memory.hold(ops),
                     .chunks = memory.hold(chunks),
                     .op_count = static_cast<int32_t>(ops.size()),
                     .chunk_count = static_cast<int32_t>(chunks.size()),
                     .factor = factor,
                     .device_factor = device_factor},
                    {});
  }
};
AMPGUARD_RUN_ON_EACH_BACKEND(Apply);

constexpr std::array<int64_t, 7> kSizes = {0, 1, 8, 17, kernels::kChunkSize, kernels::kChunkSize + 1, 20011};

TEST_P(Apply, CopiesBytesOfAnySizeAndAlignment) {
  DeviceMemory memory(backend());
  std::vector<ApplyOp> ops;
  std::vector<std::vector<uint8_t>> expected;
  for (const int64_t size : kSizes) {
    for (const auto& [from_offset, to_offset] : {std::pair(0, 0), std::pair(1, 0), std::pair(0, 3)}) {
      std::vector<uint8_t>& bytes = expected.emplace_back(size);
      for (int64_t at = 0; at < size; ++at) bytes[at] = static_cast<uint8_t>((at + ops.size()) % 251);
      ops.push_back(
          {.from = memory.hold(bytes, from_offset), .to = memory.allocate<uint8_t>(size, to_offset), .size = size});
    }
  }
  run(memory, ops, 7);
  for (size_t index = 0; index < ops.size(); ++index)
    EXPECT_EQ(memory.read(static_cast<uint8_t*>(ops[index].to), ops[index].size), expected[index]) << index;
}

TEST_P(Apply, MultipliesAndAddsFromEachType) {
  // These are the bits of 1.5 and -2 in each narrow type.
  const std::map<DType, std::array<uint16_t, 2>> bits = {{DType::kFloat16, {0x3E00, 0xC000}},
                                                         {DType::kBFloat16, {0x3FC0, 0xC000}}};
  DeviceMemory memory(backend());
  std::vector<ApplyOp> ops;
  std::vector<std::vector<float>> expected;
  for (const int64_t size : kSizes) {
    for (const DType type : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
      for (const ApplyKind kind : {ApplyKind::kMultiply, ApplyKind::kAdd}) {
        const size_t offset = ops.size() % 5 == 0 ? 1 : 0;
        std::vector<float> wide(size);
        std::vector<uint16_t> narrow(size);
        std::vector<float> before(size);
        std::iota(before.begin(), before.end(), 1.0F);
        std::vector<float>& after = expected.emplace_back(size);
        for (int64_t at = 0; at < size; ++at) {
          const int which = at % 3 == 0 ? 0 : 1;
          wide[at] = which == 0 ? 1.5F : -2;
          if (type != DType::kFloat32) narrow[at] = bits.at(type)[which];
          after[at] = (kind == ApplyKind::kAdd ? before[at] : 0) + (3 * wide[at]);
        }
        const void* from =
            type == DType::kFloat32 ? static_cast<void*>(memory.hold(wide, offset)) : memory.hold(narrow, offset);
        ops.push_back({.from = from, .to = memory.hold(before), .size = size, .kind = kind, .from_type = type});
      }
    }
  }
  run(memory, ops, 3);
  for (size_t index = 0; index < ops.size(); ++index)
    EXPECT_EQ(memory.read(static_cast<float*>(ops[index].to), ops[index].size), expected[index]) << index;
}

TEST_P(Apply, RoundsASumOnce) {
  DeviceMemory memory(backend());
  // (1 + e)(1 + e) - (1 + 2e) is e^2, of which a product rounded by itself keeps nothing.
  constexpr float kE = 0x1p-20F;
  float* sums = memory.hold(std::vector<float>(9, -(1 + (2 * kE))));
  run(memory, {{.from = memory.hold(std::vector<float>(9, 1 + kE)), .to = sums, .size = 9, .kind = ApplyKind::kAdd}},
      1 + kE);
  EXPECT_THAT(memory.read(sums, 9), ::testing::Each(kE * kE));
}

TEST_P(Apply, WorksOnFp64WithAllItsDigits) {
  DeviceMemory memory(backend());
  constexpr double kE = 0x1p-40;
  const double* from = memory.hold(std::vector<double>(300, 1 + kE));
  double* product = memory.allocate<double>(300);
  double* sum = memory.hold(std::vector<double>(300, -(1 + (2 * kE))));
  run(memory,
      {{.from = from, .to = product, .size = 300, .kind = ApplyKind::kMultiply, .element_bytes = 8},
       {.from = from, .to = sum, .size = 300, .kind = ApplyKind::kAdd, .element_bytes = 8}},
      1 + kE);
  EXPECT_THAT(memory.read(product, 300), ::testing::Each(1 + (2 * kE)));
  EXPECT_THAT(memory.read(sum, 300), ::testing::Each(kE * kE));
}

TEST_P(Apply, MultipliesInPlaceByAFactorThatTheHostDoesNotKnow) {
  DeviceMemory memory(backend());
  float* values = memory.hold(std::vector<float>(19, 3));
  run(memory, {{.from = values, .to = values, .size = 19, .kind = ApplyKind::kMultiply}}, 7,
      memory.hold(std::vector{0.5F}));
  EXPECT_THAT(memory.read(values, 19), ::testing::Each(1.5F));
}

// The source is [2, 3, length], with its last two axes swapped in memory or not. The target has gaps between its rows.
TEST_P(Apply, FollowsTheLayoutsOfBothSides) {
  const auto check = [&]<class T>(ApplyKind kind, int64_t length, bool swapped, int64_t skipped, T /*type*/) {
    DeviceMemory memory(backend());
    const int64_t size = (6 * length) - skipped;
    const int64_t row = (2 * length) + 8;
    const int64_t pitch = row + 16;
    std::vector<T> from(6 * length);
    std::vector<T> expected(3 * pitch, T{1});
    for (int64_t index = 0; index < 6 * length; ++index) {
      const int64_t outer = index / (3 * length);
      const int64_t place = swapped ? (outer * 3 * length) + (index % length * 3) + (index / length % 3) : index;
      from[place] = static_cast<T>(index % 251);
      const int64_t at = index - skipped;
      if (at >= 0) expected[(at / row * pitch) + (at % row)] = static_cast<T>(from[place] + (kind == ApplyKind::kAdd));
    }
    T* to = memory.hold(std::vector<T>(3 * pitch, T{1}));
    run(memory,
        {{.from = memory.hold(from),
          .to = to,
          .size = size,
          .kind = kind,
          .element_bytes = sizeof(T),
          .from_layout = swapped ? kernels::Layout{skipped, length, 3, 3, 1, 3 * length} : kernels::Layout{skipped},
          .to_layout = {.inner_size = row, .middle_size = 3, .middle_stride = pitch}}},
        1);
    EXPECT_EQ(memory.read(to, 3 * pitch), expected) << sizeof(T) << " " << length << " " << swapped << " " << skipped;
  };
  for (const int64_t length : {5, kernels::kChunkSize}) {
    for (const bool swapped : {false, true}) {
      for (const int64_t skipped : {0, 7, 16}) {
        check(ApplyKind::kCopyBytes, length, swapped, skipped, uint8_t{});
        check(ApplyKind::kCopyBytes, length, swapped, skipped, uint16_t{});
        check(ApplyKind::kCopyBytes, length, swapped, skipped, float{});
        check(ApplyKind::kCopyBytes, length, swapped, skipped, double{});
        check(ApplyKind::kAdd, length, swapped, skipped, float{});
        check(ApplyKind::kAdd, length, swapped, skipped, double{});
      }
    }
  }
}

}  // namespace
}  // namespace ampguard::testing
