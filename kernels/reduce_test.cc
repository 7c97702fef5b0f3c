#include "kernels/reduce.h"

#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <set>

#include "kernels/testing/backends.h"
#include "kernels/testing/rig.h"

namespace ampguard::testing {
namespace {

using kernels::Reduction;
using kernels::ReductionKind;
using ::testing::ElementsAre;

class Reduce : public OnEachBackend {
 protected:
  static std::vector<uint64_t> run(DeviceMemory& memory, const std::vector<Reduction>& reductions) {
    const std::vector<kernels::Chunk> chunks = kernels::make_chunks(reductions);
    uint64_t* results = memory.hold(std::vector<uint64_t>(reductions.size()));
    backend().reduce({.reductions = memory.hold(reductions),
                      .chunks = memory.hold(chunks),
                      .reduction_count = static_cast<int32_t>(reductions.size()),
                      .chunk_count = static_cast<int32_t>(chunks.size()),
                      .results = results},
                     {});
    return memory.read(results, std::ssize(reductions));
  }
};
AMPGUARD_RUN_ON_EACH_BACKEND(Reduce);

TEST_P(Reduce, SumsEveryWordOnce) {
  DeviceMemory memory(backend());
  std::vector<Reduction> reductions;
  std::vector<uint64_t> expected;
  for (const int64_t size : {0, 1, 31, 33, 129, kernels::kChunkSize, kernels::kChunkSize + 1, 20011}) {
    std::vector<uint32_t> words(size);
    std::iota(words.begin(), words.end(), 1);
    reductions.push_back({.words = memory.hold(words, 1), .size = size});
    expected.push_back(size * (size + 1) / 2);
  }
  EXPECT_EQ(run(memory, reductions), expected);
}

TEST_P(Reduce, CountsTheWordsThatDifferInEachWidth) {
  DeviceMemory memory(backend());
  std::vector<uint8_t> bytes(80000);
  const uint8_t* before = memory.hold(bytes);
  for (const size_t place : {0, 1, 2, 4, 79999}) bytes[place] = 1;
  std::vector<Reduction> reductions;
  for (const int32_t width : {1, 2, 4, 8})
    reductions.push_back({memory.hold(bytes), before, 80000 / width, ReductionKind::kDifferences, width});
  EXPECT_THAT(run(memory, reductions), ElementsAre(5, 4, 3, 2));
}

TEST_P(Reduce, CountsInfinitiesAndNans) {
  DeviceMemory memory(backend());
  const float* values = memory.hold(std::vector<float>{0, NAN, 3e38F, -INFINITY, 1e-45F, INFINITY});
  EXPECT_THAT(run(memory, {{values, nullptr, 6, ReductionKind::kNonFinite, 4, 0x7F800000}}), ElementsAre(3));
}

TEST_P(Reduce, HashesTellOrdersApart) {
  DeviceMemory memory(backend());
  std::vector<Reduction> reductions;
  std::vector<uint8_t> words = {0, 0, 0, 1, 1, 1};
  do {
    reductions.push_back({memory.hold(words), nullptr, 6, ReductionKind::kHash, 1});
  } while (std::ranges::next_permutation(words).found);
  // Three zeros give the sum of SplitMix64's first three numbers from the seed 0.
  reductions.push_back({memory.hold(words), nullptr, 3, ReductionKind::kHash, 1});
  const std::vector<uint64_t> hashes = run(memory, reductions);
  EXPECT_EQ(std::set(hashes.begin(), hashes.end()).size(), 21);
  EXPECT_EQ(hashes.back(), 0xE220A8397B1DCDAFU + 0x6E789E6AA1B965F4U + 0x06C45D188009454FU);
}

}  // namespace
}  // namespace ampguard::testing
