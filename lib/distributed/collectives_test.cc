#include <torch/torch.h>

#include "ampguard/testing/rank_training.h"

namespace ampguard::testing {
namespace {

void expect_right_results(const Ranks& ranks) {
  Collectives& all = ranks.collectives();
  const int64_t size = ranks.size();
  const auto on_device = torch::device(ranks.device());
  for (const at::ScalarType type : {at::kFloat, at::kDouble, at::kLong}) {
    const at::Tensor ramp = torch::arange(3 * size, on_device.dtype(type));
    const at::Tensor whole = ramp * (ranks.rank() + 1);
    const at::Tensor part = torch::empty({3}, ramp.options());
    const at::Tensor sum = ramp * (size * (size + 1) / 2);
    all.reduce_scatter(part, whole).wait();
    EXPECT_TENSORS(part, sum.view({size, 3})[ranks.rank()]);
    all.all_reduce(whole).wait();
    EXPECT_TENSORS(whole, sum);
  }
  for (const at::ScalarType type : {at::kByte, at::kHalf, at::kBFloat16, at::kInt, at::kDouble}) {
    const at::Tensor part = torch::full({5}, ranks.rank(), on_device.dtype(type));
    const at::Tensor whole = torch::empty({5 * size}, part.options());
    all.all_gather(whole, part).wait();
    EXPECT_TENSORS(whole, torch::arange(size).repeat_interleave(5));
    all.broadcast(part, ranks.size() - 1).wait();
    EXPECT_TENSORS(part, torch::full({5}, size - 1));
  }

  // Two collectives are under way at once, each behind the work that fills it.
  const Tensors large = {torch::zeros({1 << 20}, on_device), torch::zeros({1 << 20}, on_device)};
  Pending first = all.all_reduce(large[0].add_(1));
  Pending second = all.all_reduce(large[1].add_(2));
  second.wait();
  first.wait();
  EXPECT_TENSORS(large[0] + large[1], torch::full({1 << 20}, 3 * size));
}

class Engines : public LibraryTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(Engines);

// On GPUs this test uses NCCL, on as many ranks as there are GPUs, even if that is one.
TEST_P(Engines, GiveRightResultsWithADeviceForEachRank) {
  const int count = device().is_cuda() ? std::min<int>(torch::cuda::device_count(), 4) : 3;
  on_ranks(count, device(), [](const SharedRanks& ranks) {
    EXPECT_EQ(ranks->collectives().engine(), device().is_cuda() ? "NCCL" : "MPI");
    expect_right_results(*ranks);
  });
}

TEST_P(Engines, GoThroughMpiOnASharedDevice) {
  const Job job = launch_ranks(2, [] {
    const SharedRanks ranks = join_ranks({.device = device()});
    EXPECT_EQ(ranks->collectives().engine(), "MPI");
    expect_right_results(*ranks);
    EXPECT_ERROR("NCCL needs a GPU for each rank", join_ranks({.device = device(), .engine = Engine::kNccl}));
  });
  EXPECT_TRUE(job.succeeded) << job.all_logs();
}

TEST(Collectives, RefuseBadInputAndGoOn) {
  on_ranks(2, at::kCPU, [](const SharedRanks& ranks) {
    Collectives& all = ranks->collectives();
    EXPECT_ERROR("contiguous", all.all_reduce(torch::ones({2, 2}).t()).wait());
    EXPECT_ERROR("but was given Half", all.all_reduce(torch::ones({2}, at::kHalf)).wait());
    EXPECT_ERROR("needs a whole of 4 elements", all.all_gather(torch::ones({3}), torch::ones({2})).wait());
    EXPECT_ERROR("a rank below 2", all.broadcast(torch::ones({2}), 2).wait());
    EXPECT_ERROR("timeout must be above 0", ranks->set_timeout(Seconds(0)));
    EXPECT_ERROR("another engine", join_ranks({.engine = ranks->rank() == 0 ? Engine::kMpi : Engine::kAutomatic}));
    all.all_reduce(torch::ones({0})).wait();
    expect_right_results(*ranks);
  });
}

TEST(Collectives, StayInsideTheirGroup) {
  on_ranks(3, at::kCPU, [](const SharedRanks& ranks) {
    const SharedRanks group = join_ranks({.group = ranks->rank() % 2});
    EXPECT_EQ(group->size(), ranks->rank() == 1 ? 1 : 2);
    EXPECT_EQ(group->rank(), ranks->rank() / 2);
    expect_right_results(*group);
  });
}

TEST(Sampler, DealsEachRowOnceInTheSameBatchesOnAnyNumberOfRanks) {
  on_ranks(3, at::kCPU, [](const SharedRanks& ranks) {
    const Tensors alone = Sampler(16, {.batch_size = 5, .seed = 3}).rows_of_epoch(1);
    const Sampler sampler(16, {.batch_size = 5, .seed = 3, .ranks = ranks});
    const Tensors mine = sampler.rows_of_epoch(1);
    ASSERT_EQ(mine.size(), ranks->rank() == 0 ? 4 : 3);
    EXPECT_EQ(sampler.batches([](const at::Tensor& rows) { return Batch{rows}; }).size(), mine.size());
    for (size_t batch = 0; batch < mine.size(); ++batch) {
      EXPECT_TENSORS(mine[batch], alone[batch].tensor_split(3)[ranks->rank()]);
    }
    EXPECT_TENSORS(std::get<0>(torch::cat(alone).sort()), torch::arange(16));
    EXPECT_FALSE(torch::cat(sampler.rows_of_epoch(0)).equal(torch::cat(mine)));
    EXPECT_ERROR("at least the number of ranks, 3", Sampler(16, {.batch_size = 2, .ranks = ranks}));
    EXPECT_ERROR("rows must be at least 1", Sampler(0, {}));
  });
}

}  // namespace
}  // namespace ampguard::testing
