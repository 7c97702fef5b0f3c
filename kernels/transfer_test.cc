#include "kernels/transfer.h"

#include <gmock/gmock.h>

#include <cmath>
#include <map>
#include <numeric>

#include "kernels/testing/backends.h"
#include "kernels/testing/rig.h"

namespace ampguard::testing {
namespace {

using kernels::DType;
using kernels::Move;
using kernels::MoveKind;

class Transfer : public OnEachBackend {
 protected:
  static void run(DeviceMemory& memory, const std::vector<Move>& moves, float factor,
                  const float* only_if_finite = nullptr) {
    const std::vector<kernels::Chunk> chunks = kernels::make_chunks(moves);
    backend().transfer({.moves = memory.hold(moves),
                        .chunks = memory.hold(chunks),
                        .move_count = static_cast<int32_t>(moves.size()),
                        .chunk_count = static_cast<int32_t>(chunks.size()),
                        .factor = factor,
                        .only_if_finite = only_if_finite},
                       {});
  }
};
AMPGUARD_RUN_ON_EACH_BACKEND(Transfer);

constexpr std::array<int64_t, 7> kSizes = {0, 1, 8, 17, kernels::kChunkSize, kernels::kChunkSize + 1, 20011};

TEST_P(Transfer, CopiesBytesOfAnySizeAndAlignment) {
  DeviceMemory memory(backend());
  std::vector<Move> moves;
  std::vector<std::vector<uint8_t>> expected;
  for (const int64_t size : kSizes) {
    for (const auto& [from_offset, to_offset] : {std::pair(0, 0), std::pair(1, 0), std::pair(0, 3)}) {
      std::vector<uint8_t>& bytes = expected.emplace_back(size);
      for (int64_t at = 0; at < size; ++at) bytes[at] = static_cast<uint8_t>((at + moves.size()) % 251);
      moves.push_back(
          {.from = memory.hold(bytes, from_offset), .to = memory.allocate<uint8_t>(size, to_offset), .size = size});
    }
  }
  run(memory, moves, 7);
  for (size_t index = 0; index < moves.size(); ++index)
    EXPECT_EQ(memory.read(static_cast<uint8_t*>(moves[index].to), moves[index].size), expected[index]) << index;
}

TEST_P(Transfer, MultipliesAndAddsFromEachType) {
  // 1.5 and -2 in each narrow type.
  const std::map<DType, std::array<uint16_t, 2>> bits = {{DType::kFloat16, {0x3E00, 0xC000}},
                                                         {DType::kBFloat16, {0x3FC0, 0xC000}}};
  DeviceMemory memory(backend());
  std::vector<Move> moves;
  std::vector<std::vector<float>> expected;
  for (const int64_t size : kSizes) {
    for (const DType type : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
      for (const MoveKind kind : {MoveKind::kMultiply, MoveKind::kAdd}) {
        const size_t offset = moves.size() % 5 == 0 ? 1 : 0;
        std::vector<float> wide(size);
        std::vector<uint16_t> narrow(size);
        std::vector<float> before(size);
        std::iota(before.begin(), before.end(), 1.0F);
        std::vector<float>& after = expected.emplace_back(size);
        for (int64_t at = 0; at < size; ++at) {
          const int which = at % 3 == 0 ? 0 : 1;
          wide[at] = which == 0 ? 1.5F : -2;
          if (type != DType::kFloat32) narrow[at] = bits.at(type)[which];
          after[at] = (kind == MoveKind::kAdd ? before[at] : 0) + (3 * wide[at]);
        }
        const void* from =
            type == DType::kFloat32 ? static_cast<void*>(memory.hold(wide, offset)) : memory.hold(narrow, offset);
        moves.push_back({.from = from, .to = memory.hold(before), .size = size, .kind = kind, .from_type = type});
      }
    }
  }
  run(memory, moves, 3);
  for (size_t index = 0; index < moves.size(); ++index)
    EXPECT_EQ(memory.read(static_cast<float*>(moves[index].to), moves[index].size), expected[index]) << index;
}

TEST_P(Transfer, RoundsASumOnce) {
  DeviceMemory memory(backend());
  // (1 + e)(1 + e) - (1 + 2e) is e^2, of which a product rounded by itself keeps nothing.
  constexpr float kE = 0x1p-20F;
  float* sums = memory.hold(std::vector<float>(9, -(1 + (2 * kE))));
  run(memory, {{.from = memory.hold(std::vector<float>(9, 1 + kE)), .to = sums, .size = 9, .kind = MoveKind::kAdd}},
      1 + kE);
  EXPECT_THAT(memory.read(sums, 9), ::testing::Each(kE * kE));
}

TEST_P(Transfer, IsCalledOffByANumberThatIsNotFinite) {
  DeviceMemory memory(backend());
  float* sum = memory.hold(std::vector<float>{1});
  for (const float witness : {NAN, 5.0F, INFINITY, -INFINITY}) {
    run(memory, {{.from = memory.hold(std::vector<float>{1}), .to = sum, .size = 1, .kind = MoveKind::kAdd}}, 1,
        memory.hold(std::vector{witness}));
  }
  EXPECT_THAT(memory.read(sum, 1), ::testing::ElementsAre(2));
}

}  // namespace
}  // namespace ampguard::testing
