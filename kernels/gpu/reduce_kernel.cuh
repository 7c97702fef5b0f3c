// This kernel does the work of Backend::reduce().
#pragma once

#include <cstdint>

#include "kernels/chunk_work.h"
#include "kernels/gpu/device.h"
#include "kernels/reduce.h"

namespace ampguard::kernels::gpu::AMPGUARD_DEVICE_NAMESPACE {

inline constexpr int kReduceThreads = 128;

AMPGUARD_KERNEL(kReduceThreads) reduce_kernel(const Reduce reduce) {
  const int thread = device::thread_index();
  const Chunk chunk = reduce.chunks[device::block_index()];
  const Reduction reduction = reduce.reductions[chunk.tensor];
  const Span span = span_of(chunk, reduction.size);
  // A warp returns as a whole or not at all, because the shuffles below need all of its threads.
  if (span.begin + (thread - (thread % kWarpSize)) >= span.end) return;
  uint64_t sum = reduce_over(reduction, span.begin + thread, span.end, kReduceThreads);
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) sum += device::shuffle_down(sum, distance);
  if (thread % kWarpSize == 0 && sum != 0) device::atomic_add(&reduce.results[chunk.tensor], sum);
}

}  // namespace ampguard::kernels::gpu::AMPGUARD_DEVICE_NAMESPACE
