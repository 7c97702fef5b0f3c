// This header gathers what all elements of one chunk share, so that it is read once before the loop over them.
#pragma once

#include <cstdint>

#include "kernels/decision.h"
#include "kernels/portability.h"
#include "kernels/step.h"
#include "kernels/unscale.h"

namespace ampguard::kernels {

// A Span is the elements [begin, end) of a tensor.
struct Span {
  int64_t begin = 0;
  int64_t end = 0;
};

AMPGUARD_ANYWHERE Span span_of(const Chunk& chunk, int64_t tensor_size) {
  const int64_t begin = static_cast<int64_t>(chunk.index) * kChunkSize;
  return {.begin = begin, .end = begin + kChunkSize < tensor_size ? begin + kChunkSize : tensor_size};
}

// The fields are copies. Behind pointers, each store to a weight would make the compiler load them all again.
struct CommitWork {
  TensorSlot slot;
  GroupRule group;
  Coefficients coefficients;
  Span span;
  float unscale = 1;
  float clip = 1;
  float max_value = 0;
  float largest_weight = kLargestFloat;
};

AMPGUARD_ANYWHERE bool has_work(const TensorSlot& slot) { return slot.gradient != nullptr || slot.average != nullptr; }

AMPGUARD_ANYWHERE float largest_weight_of(const TensorSlot& slot) {
  if (slot.narrow == nullptr) return kLargestFloat;
  return slot.narrow_type == DType::kFloat16 ? 65504.0F : kLargestBFloat16;
}

// The direct kernel runs before the step has coefficients, and so takes this part of the work alone.
AMPGUARD_ANYWHERE CommitWork gradient_work(const Step& step, const Chunk& chunk) {
  const TensorSlot& slot = step.tensors[chunk.tensor];
  const GroupRule& group = step.groups[slot.group];
  return {
      .slot = slot,
      .group = group,
      .coefficients = {},
      .span = span_of(chunk, slot.size),
      .unscale = unscale_factor(step),
      .clip = step.decision->clip * group.sign,
      .max_value = step.max_value,
      .largest_weight = largest_weight_of(slot),
  };
}

AMPGUARD_ANYWHERE CommitWork commit_work(const Step& step, const Chunk& chunk) {
  CommitWork work = gradient_work(step, chunk);
  work.coefficients = step.coefficients[chunk.tensor];
  return work;
}

}  // namespace ampguard::kernels
