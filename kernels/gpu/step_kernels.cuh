// This file has the kernels of a step, the unscale kernel, and the launches of all kernels. nvcc compiles it for a
// GPU, and the host's compiler for the emulator.
#pragma once

#include <atomic>
#include <cstdint>

#include "kernels/backend.h"
#include "kernels/chunk_work.h"
#include "kernels/decision.h"
#include "kernels/gpu/apply_kernel.cuh"
#include "kernels/gpu/device.h"
#include "kernels/gpu/packed_lanes.cuh"
#include "kernels/gpu/reduce_kernel.cuh"

// Both compilations end up in one test program, so they differ in a namespace.
namespace ampguard::kernels::gpu::AMPGUARD_DEVICE_NAMESPACE {

#include "kernels/update_rule.inc"

inline constexpr int kChunkThreads = 256;
inline constexpr int kDecideThreads = 512;
static_assert(kChunkSize % kPackSize == 0, "every chunk of an aligned tensor has to start on a pack");

template <int kThreads>
struct BlockMemory {
  Totals warp_totals[kThreads / kWarpSize];
  Outcome outcome;
};

// Returns the block's sum, in thread 0 only. It uses a fixed tree instead of atomics, so that it repeats bit for bit.
template <int kThreads>
AMPGUARD_DEVICE Totals sum_over_block(Totals mine, BlockMemory<kThreads>& memory) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    mine = combine(mine, {.sum_of_squares = device::shuffle_down(mine.sum_of_squares, distance),
                          .non_finite = device::shuffle_down(mine.non_finite, distance),
                          .first_non_finite = device::shuffle_down(mine.first_non_finite, distance),
                          .non_finite_loss = device::shuffle_down(mine.non_finite_loss, distance)});
  }
  const int thread = device::thread_index();
  if (thread % kWarpSize == 0) memory.warp_totals[thread / kWarpSize] = mine;
  device::sync_block();
  if (thread == 0) {
    for (int warp = 1; warp < kThreads / kWarpSize; ++warp) mine = combine(mine, memory.warp_totals[warp]);
  }
  return mine;
}

AMPGUARD_KERNEL(kChunkThreads) unscale_kernel(const Unscale unscale) {
  const int64_t thread = device::thread_index();
  const Chunk chunk = unscale.chunks[device::block_index()];
  const UnscaleSlot slot = unscale.slots[chunk.tensor];
  const Span span = span_of(chunk, slot.size);
  bool holds_values = false;
  if (earlier_found_inf(slot, chunk).non_finite > 0) {
    for (int64_t at = span.begin + thread; at < span.end; at += kChunkThreads) holds_values |= slot.sum[at] != 0;
    // Other threads are about to write the elements that this one has read.
    device::sync_block();
  }

  const float factor = unscale_factor(unscale);
  int32_t non_finite = 0;
  const int64_t packed_end = end_of_packs(span, address_of(slot.gradient) | address_of(slot.sum));
  for (int64_t at = span.begin + (thread * kPackSize); at < packed_end; at += int64_t{kChunkThreads} * kPackSize) {
    const Pack pack = unscale_elements<PackedLanes>(slot, factor, at);
    for (const float item : pack.items) non_finite += is_finite(item) ? 0 : 1;
  }
  for (int64_t at = packed_end + thread; at < span.end; at += kChunkThreads) {
    non_finite += is_finite(unscale_elements<ScalarLanes>(slot, factor, at)) ? 0 : 1;
  }

  const Totals sum = sum_over_block({.sum_of_squares = holds_values ? 1.0 : 0.0, .non_finite = non_finite},
                                    device::shared<BlockMemory<kChunkThreads>>());
  if (thread != 0) return;
  slot.found_inf[chunk.index] =
      found_inf_after(unscale, earlier_found_inf(slot, chunk), /*was_cleared=*/sum.sum_of_squares == 0, sum.non_finite);
}

AMPGUARD_KERNEL(kChunkThreads) measure_kernel(const Step step) {
  const int64_t index = device::block_index();
  const int64_t thread = device::thread_index();
  const Chunk chunk = step.chunks[index];
  const TensorSlot slot = step.tensors[chunk.tensor];
  if (slot.gradient == nullptr) {
    if (thread == 0) step.partials[index] = {};
    return;
  }
  const float unscale = unscale_factor(step);
  const Span span = span_of(chunk, slot.size);
  const int64_t packed_end = end_of_packs(span, address_of(slot.gradient));

  Partial mine;
  for (int64_t at = span.begin + (thread * kPackSize); at < packed_end; at += int64_t{kChunkThreads} * kPackSize) {
    const Pack pack = load_gradient<PackedLanes>(slot, at);
    for (const float item : pack.items) add_element(mine, item * unscale);
  }
  for (int64_t at = packed_end + thread; at < span.end; at += kChunkThreads) {
    add_element(mine, load_gradient<ScalarLanes>(slot, at) * unscale);
  }

  const Totals sum = sum_over_block({.sum_of_squares = mine.sum_of_squares, .non_finite = mine.non_finite},
                                    device::shared<BlockMemory<kChunkThreads>>());
  if (thread == 0) step.partials[index] = {.sum_of_squares = sum.sum_of_squares, .non_finite = sum.non_finite};
}

// Decide runs as one block, because it needs every partial and a barrier reaches no further than a block.
AMPGUARD_ONE_BLOCK_KERNEL(kDecideThreads) decide_kernel(const Step step) {
  const int64_t thread = device::thread_index();
  auto& memory = device::shared<BlockMemory<kDecideThreads>>();

  Totals mine;
  for (int64_t chunk = thread; chunk < step.chunk_count; chunk += kDecideThreads) {
    mine = combine(mine, totals_of_chunk(step, chunk));
  }
  const Totals sum = sum_over_block(mine, memory);
  if (thread == 0) memory.outcome = record_decision(step, sum);
  device::sync_block();

  if (memory.outcome != Outcome::kApplied || step.progress == nullptr) return;
  for (int64_t tensor = thread; tensor < step.tensor_count; tensor += kDecideThreads) advance_tensor(step, tensor);
}

AMPGUARD_KERNEL(kChunkThreads) direct_kernel(const Step step) {
  const Chunk chunk = step.chunks[device::block_index()];
  if (step.tensors[chunk.tensor].direction == nullptr) return;
  const CommitWork work = gradient_work(step, chunk);
  const bool is_applied = step.decision->outcome == Outcome::kApplied;
  const int64_t thread = device::thread_index();
  const auto& [begin, end] = work.span;
  const int64_t packed_end = end_of_packs(
      work.span, address_of(work.slot.gradient) | address_of(work.slot.first_moment) | address_of(work.slot.direction));

  for (int64_t at = begin + (thread * kPackSize); at < packed_end; at += int64_t{kChunkThreads} * kPackSize) {
    direct_elements<PackedLanes>(work, is_applied, at);
  }
  for (int64_t at = packed_end + thread; at < end; at += kChunkThreads) {
    direct_elements<ScalarLanes>(work, is_applied, at);
  }
}

AMPGUARD_KERNEL(kChunkThreads) commit_kernel(const Step step) {
  const Chunk chunk = step.chunks[device::block_index()];
  if (step.decision->outcome != Outcome::kApplied || !has_work(step.tensors[chunk.tensor])) return;
  const int64_t thread = device::thread_index();
  const CommitWork work = commit_work(step, chunk);
  const TensorSlot& slot = work.slot;
  const int64_t packed_end = end_of_packs(
      work.span, address_of(slot.gradient) | address_of(slot.master) | address_of(slot.narrow) |
                     address_of(slot.first_moment) | address_of(slot.second_moment) |
                     address_of(slot.max_second_moment) | address_of(slot.average) | address_of(slot.direction));

  for (int64_t at = work.span.begin + (thread * kPackSize); at < packed_end; at += int64_t{kChunkThreads} * kPackSize) {
    commit_elements<PackedLanes>(work, at);
  }
  for (int64_t at = packed_end + thread; at < work.span.end; at += kChunkThreads) {
    commit_elements<ScalarLanes>(work, at);
  }
}

class GpuBackend final : public Backend {
 public:
  void measure(const Step& step, const Context& context) override {
    if (step.chunk_count == 0) return;  // CUDA refuses an empty grid.
    device::launch("measure", measure_kernel, step.chunk_count, kChunkThreads, context.stream, step);
    ++measure_launches_;
  }
  void decide(const Step& step, const Context& context) override {
    device::launch("decide", decide_kernel, 1, kDecideThreads, context.stream, step);
    ++decide_launches_;
  }
  void direct(const Step& step, const Context& context) override {
    if (step.chunk_count == 0) return;
    device::launch("direct", direct_kernel, step.chunk_count, kChunkThreads, context.stream, step);
  }
  void commit(const Step& step, const Context& context) override {
    if (step.chunk_count == 0) return;
    device::launch("commit", commit_kernel, step.chunk_count, kChunkThreads, context.stream, step);
    ++commit_launches_;
  }

  void unscale(const Unscale& unscale, const Context& context) override {
    if (unscale.chunk_count == 0) return;
    device::launch("unscale", unscale_kernel, unscale.chunk_count, kChunkThreads, context.stream, unscale);
  }
  void apply(const Apply& apply, const Context& context) override {
    if (apply.chunk_count == 0) return;
    device::launch("apply", apply_kernel, apply.chunk_count, kApplyThreads, context.stream, apply);
  }
  void reduce(const Reduce& reduce, const Context& context) override {
    if (reduce.chunk_count == 0) return;
    device::launch("reduce", reduce_kernel, reduce.chunk_count, kReduceThreads, context.stream, reduce);
  }

  uint64_t capture_on(const Context& context) override { return device::capture_on(context.stream); }
  void give_to_capture(const std::shared_ptr<void>& token, const Context& context) override {
    device::give_to_capture(token, context.stream);
  }
  void beside_capture(const std::function<void()>& work) override { device::beside_capture(work); }

  void* allocate(size_t bytes) override { return device::allocate(bytes); }
  void release(void* memory) override { device::release(memory); }
  void upload(void* destination, const void* source, size_t bytes, const Context& context) override {
    download(destination, source, bytes, context);
  }
  void download(void* destination, const void* source, size_t bytes, const Context& context) override {
    if (bytes == 0) return;
    device::copy_and_wait(destination, source, bytes, context.stream);
    ++waits_;
  }

  Counters counters() const override {
    return {.measure_launches = measure_launches_,
            .decide_launches = decide_launches_,
            .commit_launches = commit_launches_,
            .waits = waits_};
  }

 private:
  std::atomic<int64_t> measure_launches_ = 0;
  std::atomic<int64_t> decide_launches_ = 0;
  std::atomic<int64_t> commit_launches_ = 0;
  std::atomic<int64_t> waits_ = 0;
};

}  // namespace ampguard::kernels::gpu::AMPGUARD_DEVICE_NAMESPACE
