#include "kernels/unscale.h"

#include <gmock/gmock.h>

#include <cmath>

#include "kernels/testing/backends.h"
#include "kernels/testing/rig.h"

namespace ampguard::testing {
namespace {

using kernels::DType;
using kernels::FoundInf;
using kernels::kChunkSize;
using kernels::UnscaleSlot;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FieldsAre;

class Unscale : public OnEachBackend {
 protected:
  static void run(DeviceMemory& memory, const std::vector<UnscaleSlot>& slots, float loss = 0) {
    const std::vector<kernels::Chunk> chunks = kernels::make_chunks(slots);
    backend().unscale({.slots = memory.hold(slots),
                       .chunks = memory.hold(chunks),
                       .slot_count = static_cast<int32_t>(slots.size()),
                       .chunk_count = static_cast<int32_t>(chunks.size()),
                       .scale = memory.hold(std::vector<float>{0x1p30F}),
                       .loss = memory.hold(std::vector<float>{loss})},
                      {});
  }
};
AMPGUARD_RUN_ON_EACH_BACKEND(Unscale);

TEST_P(Unscale, DividesAndAddsEveryElementOfEachTypeAtAnyAlignment) {
  DeviceMemory memory(backend());
  std::vector<UnscaleSlot> slots;
  for (const int64_t size : {1, 7, 33, kChunkSize + 9}) {
    for (const int offset : {0, 1}) {
      for (const int16_t accumulate : {int16_t{0}, int16_t{1}}) {
        // Each gradient holds the number 3 in its own type.
        for (const auto& [type, gradient] : std::vector<std::pair<DType, const void*>>{
                 {DType::kFloat32, memory.hold(std::vector<float>(size, 3), offset)},
                 {DType::kFloat16, memory.hold(std::vector<uint16_t>(size, 0x4200), offset)},
                 {DType::kBFloat16, memory.hold(std::vector<uint16_t>(size, 0x4040), offset)}}) {
          slots.push_back({.gradient = gradient,
                           .sum = memory.hold(std::vector<float>(size, 0x1p-30F)),
                           .found_inf = memory.hold(std::vector<FoundInf>(2, {.non_finite = 9})),
                           .size = size,
                           .gradient_type = type,
                           .accumulate = accumulate});
        }
      }
    }
  }
  run(memory, slots);
  for (const UnscaleSlot& slot : slots) {
    EXPECT_THAT(memory.read(slot.sum, slot.size), Each((slot.accumulate != 0 ? 4 : 3) * 0x1p-30F));
    EXPECT_THAT(memory.read(slot.found_inf, slot.size > kChunkSize ? 2 : 1), Each(FieldsAre(0, 0)));
  }
}

TEST_P(Unscale, CountsWhatIsNotFiniteInPlaceAndBlamesALossThatIsNot) {
  for (const float loss : {1.0F, NAN}) {
    DeviceMemory memory(backend());
    std::vector<float> values((2 * kChunkSize) + 3, 1);
    values[5] = INFINITY;
    values[kChunkSize - 1] = values.back() = NAN;
    float* sum = memory.hold(values);
    auto* found_inf = memory.allocate<FoundInf>(3);
    run(memory, {{.gradient = sum, .sum = sum, .found_inf = found_inf, .size = std::ssize(values)}}, loss);
    const int blamed = loss == 1 ? 0 : 1;
    EXPECT_THAT(memory.read(found_inf, 3), ElementsAre(FieldsAre(2, blamed), FieldsAre(0, 0), FieldsAre(1, blamed)));
  }
}

TEST_P(Unscale, AnEarlierOverflowOutlivesClampingButNotClearing) {
  DeviceMemory memory(backend());
  std::vector<float> sum(int64_t{2} * kChunkSize, 0);
  sum[kChunkSize - 3] = 100;
  FoundInf* found_inf = memory.hold(std::vector<FoundInf>(2, {.non_finite = 4, .non_finite_loss = 1}));
  run(memory, {{.gradient = memory.hold(std::vector<float>(sum.size(), 1)),
                .sum = memory.hold(sum),
                .found_inf = found_inf,
                .size = std::ssize(sum),
                .accumulate = 1,
                .has_found_inf = 1}});
  EXPECT_THAT(memory.read(found_inf, 2), ElementsAre(FieldsAre(4, 1), FieldsAre(0, 0)));
}

}  // namespace
}  // namespace ampguard::testing
