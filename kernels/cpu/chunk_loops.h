// The CPU back end has these loops over one chunk, in each vector width that this processor can run.
#pragma once

#include <vector>

#include "kernels/chunk_work.h"
#include "kernels/step.h"

namespace ampguard::kernels::cpu {

// `next` is the tensor that is likely to be processed next. The loops only prefetch it.
struct ChunkLoops {
  const char* name;
  Partial (*measure)(const TensorSlot& slot, Span span, float unscale, const TensorSlot& next);
  void (*commit)(const CommitWork& work, const TensorSlot& next);
  // The unscale loop returns the number of results that are not finite.
  int64_t (*unscale)(const UnscaleSlot& slot, Span span, float factor);
};

// The portable loops are plain C++, for any processor.
Partial measure_portably(const TensorSlot& slot, Span span, float unscale);
void commit_portably(const CommitWork& work);
// Muon's matrix products take so much longer than this loop that it has no vector form.
void direct_portably(const CommitWork& work, bool is_applied);
int64_t unscale_portably(const UnscaleSlot& slot, Span span, float factor);

// Returns the widest loops first, and none in a build without Highway or on a processor other than x86-64 with AVX2.
std::vector<ChunkLoops> vector_loops();

// Returns the vector loops, and then the portable ones.
std::vector<ChunkLoops> available_loops();

}  // namespace ampguard::kernels::cpu
