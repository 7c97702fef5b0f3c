// The unscale kernel ends a scaled backward pass. In one launch for any number of tensors, it divides the new gradients
// by the loss scale, adds them to the fp32 gradients, and records found_inf for each chunk.
#pragma once

#include <cstdint>

#include "kernels/portability.h"
#include "kernels/scalar_lanes.h"
#include "kernels/step.h"

namespace ampguard::kernels {

// An UnscaleSlot holds one tensor. `gradient` and `sum` have `size` elements in the same order, and may be one array.
struct UnscaleSlot {
  const void* gradient = nullptr;  // This gradient is still scaled.
  float* sum = nullptr;
  FoundInf* found_inf = nullptr;  // Each chunk has one entry.
  int64_t size = 0;
  DType gradient_type = DType::kFloat32;
  int16_t accumulate = 0;     // If this is set, the kernel adds to `sum`, which it otherwise overwrites.
  int16_t has_found_inf = 0;  // This is set if `found_inf` holds the entries of the passes that made `sum`.
};

// An Unscale is the argument of one launch. Its pointers are all to the back end's memory.
struct Unscale {
  const UnscaleSlot* slots = nullptr;
  const Chunk* chunks = nullptr;
  int32_t slot_count = 0;
  int32_t chunk_count = 0;
  const float* scale = nullptr;
  const float* loss = nullptr;  // The loss is null if a lower scale could make it finite.
};

AMPGUARD_ANYWHERE float unscale_factor(const Unscale& unscale) {
  return static_cast<float>(1.0 / static_cast<double>(*unscale.scale));
}

AMPGUARD_ANYWHERE FoundInf earlier_found_inf(const UnscaleSlot& slot, const Chunk& chunk) {
  return slot.accumulate != 0 && slot.has_found_inf != 0 ? slot.found_inf[chunk.index] : FoundInf{};
}

// An `earlier` overflow still counts unless the chunk has been zeroed since, as any other write may have been clipping.
AMPGUARD_ANYWHERE FoundInf found_inf_after(const Unscale& unscale, const FoundInf& earlier, bool was_cleared,
                                           int64_t non_finite) {
  FoundInf overflow = was_cleared ? FoundInf{} : earlier;
  if (non_finite > overflow.non_finite) overflow.non_finite = static_cast<int32_t>(non_finite);
  if (non_finite > 0 && unscale.loss != nullptr && !is_finite(*unscale.loss)) overflow.non_finite_loss = 1;
  return overflow;
}

}  // namespace ampguard::kernels
