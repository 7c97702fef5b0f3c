// These tests are a program of their own, because they replace operator new. The host's containers and the kernels'
// tables pass through that operator, and the bytes of tensors through LibTorch's allocator.
#include <gtest/gtest.h>
#include <torch/types.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "ampguard/amp/grad_scaler.h"
#include "ampguard/optim/optimizers.h"
#include "ampguard/testing/tensor_memory.h"
#include "kernels/backend.h"

namespace {
std::atomic<size_t> bytes_allocated = 0;
}  // namespace

[[gnu::noinline]] void* operator new(size_t bytes) {
  bytes_allocated += bytes;
  void* memory = std::malloc(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

[[gnu::noinline]] void* operator new(size_t bytes, std::align_val_t alignment) {
  bytes_allocated += bytes;
  void* memory = nullptr;
  if (posix_memalign(&memory, static_cast<size_t>(alignment), bytes) != 0) throw std::bad_alloc();
  return memory;
}
[[gnu::noinline]] void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept {
  std::free(memory);
}

namespace ampguard {
namespace {

// The heap and the tensors are counted in separate calls of `work`. LibTorch's count of tensors keeps a table of their
// addresses on the heap, and whether that table grows depends on which addresses are reused.
size_t bytes_for(const std::function<void()>& work, const std::function<void()>& prepare = [] {}) {
  prepare();
  const size_t before = bytes_allocated;
  work();
  const size_t on_heap = bytes_allocated - before;
  prepare();
  const testing::TensorMemory tensors;
  work();
  return on_heap + tensors.handed_out();
}

size_t bytes_for_a_step(int tensors, int64_t size) {
  NamedTensors weights;
  for (int index = 0; index < tensors; ++index) weights.insert(std::to_string(index), torch::ones({size}, at::kHalf));
  AdamW optimizer(weights, {.max_grad_norm = 1});
  optimizer.enable_ema(0.9);
  GradScaler scaler(at::kCPU);
  // The gradients are new and at new addresses, as after a backward pass.
  const auto make_gradients = [&] {
    for (const auto& weight : weights) weight->mutable_grad() = torch::ones_like(weight.value());
  };
  const auto step = [&] {
    scaler.step(optimizer);
    scaler.update();
  };
  // The first two steps make the optimizer's state.
  bytes_for(step, make_gradients);
  return bytes_for(step, make_gradients);
}

TEST(SteadyState, TheCountSeesTensorsAndTables) {
  constexpr int64_t kBytes = 1 << 20;
  EXPECT_GE(bytes_for([] { torch::empty({kBytes}, at::kByte); }), kBytes);
  EXPECT_GE(bytes_for([] { kernels::cpu_backend().release(kernels::cpu_backend().allocate(kBytes)); }), kBytes);
}

TEST(SteadyState, AStepAllocatesNothingThatGrowsWithTheModel) {
  const size_t for_small = bytes_for_a_step(100, 10);
  EXPECT_GT(for_small, 0);
  EXPECT_EQ(bytes_for_a_step(1000, 20000), for_small);
}

}  // namespace
}  // namespace ampguard
