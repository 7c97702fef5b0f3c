// The end of a scaled backward pass: divides what it made by the loss scale, adds that to the fp32 gradients and notes
// each overflow, in one launch for any number of tensors.
#pragma once

#include <cstdint>

#include "kernels/portability.h"
#include "kernels/scalar_lanes.h"
#include "kernels/step.h"

namespace ampguard::kernels {

// Both arrays have `size` elements in the same order, and may be the same memory.
struct UnscaleSlot {
  const void* gradient = nullptr;  // scaled
  float* sum = nullptr;
  FoundInf* found_inf = nullptr;  // one a chunk
  int64_t size = 0;
  DType gradient_type = DType::kFloat32;
  int16_t accumulate = 0;     // to what `sum` holds, which is otherwise overwritten
  int16_t has_found_inf = 0;  // of the passes that made that sum
};

// Every pointer is to the back end's memory.
struct Unscale {
  const UnscaleSlot* slots = nullptr;
  const Chunk* chunks = nullptr;
  int32_t slot_count = 0;
  int32_t chunk_count = 0;
  const float* scale = nullptr;
  const float* loss = nullptr;  // null if a lower scale could make it finite
};

AMPGUARD_ANYWHERE float unscale_factor(const Unscale& unscale) {
  return static_cast<float>(1.0 / static_cast<double>(*unscale.scale));
}

AMPGUARD_ANYWHERE FoundInf earlier_found_inf(const UnscaleSlot& slot, const Chunk& chunk) {
  return slot.accumulate != 0 && slot.has_found_inf != 0 ? slot.found_inf[chunk.index] : FoundInf{};
}

// An `earlier` overflow stands unless the chunk has been cleared since: any other write may have been clipping.
AMPGUARD_ANYWHERE FoundInf found_inf_after(const Unscale& unscale, const FoundInf& earlier, bool was_cleared,
                                           int64_t non_finite) {
  FoundInf overflow = was_cleared ? FoundInf{} : earlier;
  if (non_finite > overflow.non_finite) overflow.non_finite = static_cast<int32_t>(non_finite);
  if (non_finite > 0 && unscale.loss != nullptr && !is_finite(*unscale.loss)) overflow.non_finite_loss = 1;
  return overflow;
}

}  // namespace ampguard::kernels
