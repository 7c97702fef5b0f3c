// Multi-tensor reduce computes one integer for each of many tensors in one launch. Each result is a sum that wraps
// around, so the order of the additions does not matter.
#pragma once

#include <cstdint>

#include "kernels/portability.h"
#include "kernels/step.h"

namespace ampguard::kernels {

enum class ReductionKind : int32_t {
  kChecksum,     // The checksum does not depend on the order of the words.
  kHash,         // The hash covers the words and their positions.
  kDifferences,  // The result counts the words that differ from those of `others`.
  kNonFinite,    // The result counts the words that have all of the `exponent` bits set.
};

struct Reduction {
  const void* words = nullptr;
  const void* others = nullptr;
  int64_t size = 0;  // The size counts words.
  ReductionKind kind = ReductionKind::kChecksum;
  int32_t word_bytes = 4;  // A word has 1, 2, 4 or 8 bytes.
  uint64_t exponent = 0;
};

// A Reduce is the argument of one launch. Its pointers are all to the back end's memory.
struct Reduce {
  const Reduction* reductions = nullptr;
  const Chunk* chunks = nullptr;
  int32_t reduction_count = 0;
  int32_t chunk_count = 0;
  uint64_t* results = nullptr;  // The kernel adds each reduction's sum to its element of this array.
};

// The hash is SplitMix64's output function.
AMPGUARD_ANYWHERE uint64_t hash_of(uint64_t word, int64_t place) {
  uint64_t bits = word + (static_cast<uint64_t>(place + 1) * 0x9E3779B97F4A7C15U);
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31);
}

template <class Word>
AMPGUARD_ANYWHERE uint64_t reduce_words(const Reduction& reduction, int64_t begin, int64_t end, int64_t stride) {
  const auto* words = static_cast<const Word*>(reduction.words);
  const auto* others = static_cast<const Word*>(reduction.others);
  uint64_t sum = 0;
  if (reduction.kind == ReductionKind::kChecksum) {
    for (int64_t at = begin; at < end; at += stride) sum += words[at];
  } else if (reduction.kind == ReductionKind::kHash) {
    for (int64_t at = begin; at < end; at += stride) sum += hash_of(words[at], at);
  } else if (reduction.kind == ReductionKind::kDifferences) {
    for (int64_t at = begin; at < end; at += stride) sum += words[at] != others[at] ? 1 : 0;
  } else {
    for (int64_t at = begin; at < end; at += stride)
      sum += (words[at] & reduction.exponent) == reduction.exponent ? 1 : 0;
  }
  return sum;
}

// Returns what every `stride`th word of [begin, end) adds to the result.
AMPGUARD_ANYWHERE uint64_t reduce_over(const Reduction& reduction, int64_t begin, int64_t end, int64_t stride) {
  if (reduction.word_bytes == 1) return reduce_words<uint8_t>(reduction, begin, end, stride);
  if (reduction.word_bytes == 2) return reduce_words<uint16_t>(reduction, begin, end, stride);
  if (reduction.word_bytes == 4) return reduce_words<uint32_t>(reduction, begin, end, stride);
  return reduce_words<uint64_t>(reduction, begin, end, stride);
}

}  // namespace ampguard::kernels
