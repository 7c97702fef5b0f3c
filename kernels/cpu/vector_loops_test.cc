// The vector loops leave the limits out until an element needs them. The portable loops never do.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <random>

#include "kernels/cpu/chunk_loops.h"
#include "kernels/narrow_float.h"

namespace ampguard::testing {
namespace {

using kernels::DType;

// This size takes three iterations of the loop, then whole vectors, then single elements.
constexpr int64_t kSize = (3 * 32) + 16 + 5;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr std::array kTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
// These values lie near the ends of each type's range. The last two are only for weights: such a gradient is skipped.
constexpr std::array kExtremes = {0.0F,        3.0F,        65504.0F, 65519.0F,        65520.0F,  1e5F, 1e20F,
                                  0x1.fep127F, 0x1.ffp127F, 3e38F,    0x1.fffffep127F, kInfinity, kNan};

enum Array : uint8_t { kMaster, kVisible, kGradient, kFirst, kSecond, kLargestSecond, kAverage, kArrays };
using Arrays = std::array<std::vector<float>, kArrays>;

class Trial {
 public:
  // A trial has ordinary values, except in a few arrays at one position.
  explicit Trial(uint64_t seed) : random_(seed) {
    for (std::vector<float>& array : values_) {
      array.resize(kSize);
      for (float& value : array) value = std::uniform_real_distribution<float>(0.1F, 1)(random_);
    }
    values_[kVisible] = values_[kMaster];
    const size_t at = below(kSize);
    for (int array = 0; array < kArrays; ++array) {
      if (below(3) != 0) continue;
      const float sign = array == kSecond || array == kLargestSecond || below(2) == 0 ? 1 : -1;
      values_[array][at] = sign * kExtremes.at(below(kExtremes.size() - (array <= kVisible ? 0 : 2)));
      if (array == kMaster) values_[kVisible][at] = values_[kMaster][at];
    }
    work_.slot = {.size = kSize, .narrow_type = kTypes.at(below(3))};
    work_.span = {.end = kSize};
    work_.group = {.nesterov = below(4) == 0 ? 1 : 0,
                   .weight_decay = below(4) == 0 ? 0.1F : 0,
                   .decay_factor = std::array{1.0F, 0.99F, 0.5F, 0.0F}.at(below(4)),
                   .beta1 = 0.9F,
                   .beta2 = 0.9F,
                   .one_minus_beta2 = 0.1F,
                   .eps = below(4) == 0 ? 0 : 1e-8F};
    work_.coefficients = {.step_size = std::array{0.0F, 1e-36F, 0.01F, 100.0F}.at(below(4)),
                          .one_minus_ema_decay = 0.1F};
    moments_ = below(4);
    has_average_ = below(2) == 0;
    work_.slot.is_compact = work_.slot.narrow_type == DType::kBFloat16 && below(2) == 0 ? 1 : 0;
    work_.coefficients.noise_counter = static_cast<uint32_t>(random_());
  }

  Arrays after_a_commit(const kernels::cpu::ChunkLoops& loops) const {
    Arrays arrays = values_;
    kernels::CommitWork work = work_;
    kernels::TensorSlot& slot = work.slot;
    std::vector<uint16_t> bits(kSize);
    std::ranges::transform(arrays[kVisible], bits.begin(),
                           [&](float value) { return narrow(value, slot.narrow_type); });
    // Compact state is the low half of the master and the high halves of the moments.
    std::array<std::vector<uint16_t>, kArrays> halves;
    const auto state = [&](Array array) -> void* {
      if (slot.is_compact == 0) return arrays[array].data();
      for (const float value : arrays[array])
        halves[array].push_back(std::bit_cast<uint32_t>(value) >> (array == kMaster ? 0 : 16));
      return halves[array].data();
    };
    slot.gradient = arrays[kGradient].data();
    slot.master = state(kMaster);
    if (slot.narrow_type != DType::kFloat32) slot.narrow = bits.data();
    if (moments_ >= 1) slot.first_moment = state(kFirst);
    if (moments_ >= 2) slot.second_moment = state(kSecond);
    if (moments_ >= 3) slot.max_second_moment = state(kLargestSecond);
    if (has_average_) slot.average = arrays[kAverage].data();
    work.largest_weight = largest_weight_of(slot);
    loops.commit(work, slot);
    std::ranges::transform(bits, arrays[kVisible].begin(),
                           [&](uint16_t each) { return widen(each, slot.narrow_type); });
    for (int array = 0; array < kArrays; ++array) std::ranges::copy(halves[array], arrays[array].begin());
    return arrays;
  }

 private:
  size_t below(size_t limit) { return random_() % limit; }

  std::mt19937_64 random_;
  Arrays values_;
  kernels::CommitWork work_;
  size_t moments_ = 0;
  bool has_average_ = false;
};

bool are_the_same(float a, float b) {
  return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b) || (std::isnan(a) && std::isnan(b));
}

TEST(VectorLoops, GiveThePortableBitsWhereverAnExtremeOrAnOutsideWriteLies) {
  const std::vector<kernels::cpu::ChunkLoops> all = kernels::cpu::available_loops();
  for (uint64_t seed = 0; seed < 30'000; ++seed) {
    const Trial trial(seed);
    const Arrays expected = trial.after_a_commit(all.back());
    for (const kernels::cpu::ChunkLoops& loops : all) {
      const Arrays actual = trial.after_a_commit(loops);
      for (int array = 0; array < kArrays; ++array) {
        ASSERT_TRUE(std::ranges::equal(actual[array], expected[array], are_the_same))
            << loops.name << ", seed " << seed << ", array " << array;
      }
    }
  }
}

}  // namespace
}  // namespace ampguard::testing
