#include "kernels/cpu/cpu_backend.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <new>
#include <span>

#include "kernels/decision.h"

namespace ampguard::kernels {
namespace cpu {
namespace {

// A task is long enough for the hardware's prefetcher to get going, and short enough to spread uneven tensors evenly.
constexpr int64_t kChunksPerTask = 32;
constexpr std::align_val_t kAlignment{64};

enum class Direction : uint8_t { kFromTheFront, kFromTheBack };

template <class Chunked, class Body>
void for_each_chunk(const Chunked& step, const Context& context, Direction direction, const Body& body) {
  std::atomic<int64_t> next = 0;
  const auto run_tasks = [&] {
    for (int64_t first = 0; (first = next.fetch_add(kChunksPerTask, std::memory_order_relaxed)) < step.chunk_count;) {
      const int64_t last = std::min<int64_t>(first + kChunksPerTask, step.chunk_count);
      const int64_t shift = direction == Direction::kFromTheBack ? step.chunk_count - last - first : 0;
      for (int64_t chunk = first; chunk < last; ++chunk) body(chunk + shift);
    }
  };
  if (context.on_each_thread && step.chunk_count > kChunksPerTask) {
    context.on_each_thread(run_tasks);
  } else {
    run_tasks();
  }
}

const TensorSlot& tensor_after(const Step& step, const Chunk& chunk) {
  return step.tensors[std::min(chunk.tensor + 1, step.tensor_count - 1)];
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const ChunkLoops& loops) : loops_(loops) {}

  void measure(const Step& step, const Context& context) override {
    const float unscale = unscale_factor(step);
    for_each_chunk(step, context, Direction::kFromTheFront, [&](int64_t index) {
      const Chunk chunk = step.chunks[index];
      const TensorSlot& slot = step.tensors[chunk.tensor];
      step.partials[index] = slot.gradient != nullptr
                                 ? loops_.measure(slot, span_of(chunk, slot.size), unscale, tensor_after(step, chunk))
                                 : Partial{};
    });
  }

  void decide(const Step& step, const Context& /*context*/) override {
    Totals totals;
    for (int64_t chunk = 0; chunk < step.chunk_count; ++chunk) totals = combine(totals, totals_of_chunk(step, chunk));
    if (record_decision(step, totals) != Outcome::kApplied || step.progress == nullptr) return;
    for (int64_t tensor = 0; tensor < step.tensor_count; ++tensor) advance_tensor(step, tensor);
  }

  void direct(const Step& step, const Context& context) override {
    for_each_chunk(step, context, Direction::kFromTheFront, [&](int64_t index) {
      const Chunk chunk = step.chunks[index];
      if (step.tensors[chunk.tensor].direction != nullptr)
        direct_portably(gradient_work(step, chunk), step.decision->outcome == Outcome::kApplied);
    });
  }

  void commit(const Step& step, const Context& context) override {
    if (step.decision->outcome != Outcome::kApplied) return;
    // Commit starts from the back, because the gradients that were measured last are still in the cache.
    for_each_chunk(step, context, Direction::kFromTheBack, [&](int64_t index) {
      const Chunk chunk = step.chunks[index];
      if (has_work(step.tensors[chunk.tensor])) loops_.commit(commit_work(step, chunk), tensor_after(step, chunk));
    });
  }

  void unscale(const Unscale& unscale, const Context& context) override {
    for_each_chunk(unscale, context, Direction::kFromTheFront, [&](int64_t index) {
      const Chunk chunk = unscale.chunks[index];
      const UnscaleSlot& slot = unscale.slots[chunk.tensor];
      const Span span = span_of(chunk, slot.size);
      const FoundInf earlier = earlier_found_inf(slot, chunk);
      const bool was_cleared = earlier.non_finite == 0 || std::all_of(slot.sum + span.begin, slot.sum + span.end,
                                                                      [](float value) { return value == 0; });
      slot.found_inf[chunk.index] =
          found_inf_after(unscale, earlier, was_cleared, loops_.unscale(slot, span, unscale_factor(unscale)));
    });
  }

  // Apply is a plain loop, because the library leaves such work on CPU tensors to ATen, where it costs no launch.
  void apply(const Apply& apply, const Context& /*context*/) override {
    for (const ApplyOp& op : std::span(apply.ops, apply.op_count)) {
      for (int64_t at = 0; at < op.size; ++at) apply_element(op, factor_of(apply), at);
    }
  }
  void reduce(const Reduce& reduce, const Context& /*context*/) override {
    for (int32_t index = 0; index < reduce.reduction_count; ++index) {
      const Reduction reduction = reduce.reductions[index];
      // The compiler vectorises a loop whose length it knows.
      constexpr int64_t kBlock = 256;
      int64_t at = 0;
      for (; at + kBlock <= reduction.size; at += kBlock)
        reduce.results[index] += reduce_over(reduction, at, at + kBlock, 1);
      reduce.results[index] += reduce_over(reduction, at, reduction.size, 1);
    }
  }

  void* allocate(size_t bytes) override { return ::operator new(bytes, kAlignment); }
  void release(void* memory) override { ::operator delete(memory, kAlignment); }
  void upload(void* destination, const void* source, size_t bytes, const Context& /*context*/) override {
    if (bytes > 0) std::memcpy(destination, source, bytes);
  }
  void download(void* destination, const void* source, size_t bytes, const Context& context) override {
    upload(destination, source, bytes, context);
  }
  Counters counters() const override { return {}; }

 private:
  ChunkLoops loops_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const ChunkLoops& loops) { return std::make_unique<CpuBackend>(loops); }

}  // namespace cpu

Backend& cpu_backend() {
  // The back end is never destroyed, because a static optimizer may still release its memory at exit.
  static Backend* const backend = cpu::make_backend(cpu::available_loops().front()).release();
  return *backend;
}

}  // namespace ampguard::kernels
