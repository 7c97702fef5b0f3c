// A program of its own, because what glibc has learnt from an earlier test would hold in this one.
#include <gtest/gtest.h>
#include <torch/nn/modules/linear.h>
#include <unistd.h>

#include "ampguard/optim/optimizers.h"
#include "ampguard/train/trainer.h"

namespace ampguard::testing {
namespace {

intptr_t end_of_heap() { return reinterpret_cast<intptr_t>(sbrk(0)); }

TEST(Heap, IsNotGivenBackBetweenSteps) {
  torch::nn::Linear model(1, 1);
  SGD optimizer(model->named_parameters(), {.lr = 0.1});
  Trainer trainer(*model, optimizer, [&](const Batch& batch) { return model(batch[0]).sum(); });
  trainer.train_batch({at::ones({1, 1})});

  // Bare blocks stand for activations: a tensor's small parts may stay at the heap's end, and hold it by chance.
  constexpr intptr_t kBlock = 100'000;
  std::vector<std::vector<char>> activations(200);
  const intptr_t before = end_of_heap();
  for (std::vector<char>& block : activations) block.resize(kBlock);
  const intptr_t peak = end_of_heap();
  if (peak - before < 100 * kBlock) GTEST_SKIP() << "the allocator is not glibc's";
  activations.clear();
  EXPECT_EQ(end_of_heap(), peak);
}

}  // namespace
}  // namespace ampguard::testing
