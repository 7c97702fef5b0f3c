#include <torch/torch.h>

#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/slope.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;

// With null for `ranks` it is LibTorch's BatchNorm throughout. A batch's second tensor says where its rank leaves.
struct Net : nn::Module {
  enum Exit : uint8_t { kNowhere, kAtTheStart, kBetweenTheNorms, kAtTheEnd, kByThrowing };

  Net(at::Device device, const SharedRanks& ranks, bool recomputes = false)
      : first_norm(nn::BatchNormOptions(3), ranks),
        second_norm(nn::BatchNormOptions(3).momentum(std::nullopt), ranks),
        recomputed(recomputes) {
    torch::manual_seed(8);
    first = register_module("first", nn::Conv1d(2, 3, 1));
    second = register_module("second", nn::Conv1d(3, 3, 1));
    register_module("first_norm", first_norm);
    register_module("second_norm", second_norm);
    to(device);
  }
  std::optional<Loss> loss(const Batch& batch) {
    const auto exit = batch[1].item<int>();
    if (exit == kAtTheStart) return std::nullopt;
    const auto front = [this](const Tensors& in) { return Tensors{first_norm(first(in[0])).tanh()}; };
    const Tensors rows = {batch[0].to(first->weight.device())};
    const at::Tensor hidden = (recomputed ? recompute(*this, front, rows) : front(rows))[0];
    if (exit == kBetweenTheNorms) return std::nullopt;
    TORCH_CHECK(exit != kByThrowing, "not this batch");
    const Gathered weights(*second);
    const at::Tensor mean = (second_norm(second(hidden)) - 0.5).tanh().square().mean();
    return exit == kAtTheEnd ? std::nullopt : std::optional(Loss(mean, batch[0].size(0)));
  }
  NamedTensors whole() const {
    const Gathered weights(*this);
    return state_of(*this);
  }

  nn::Conv1d first = nullptr;
  nn::Conv1d second = nullptr;
  SyncBatchNorm first_norm;
  SyncBatchNorm second_norm;
  bool recomputed;
};

class SyncNorm : public LibraryTest {
 protected:
  Scratch scratch;
};
AMPGUARD_RUN_ON_EACH_BACKEND(SyncNorm);

TEST_P(SyncNorm, TrainsAsOneBatchOfTheRowsThatTakePart) {
  on_ranks(3, device(), [&](const SharedRanks& ranks) {
    const at::Tensor rows = torch::randn({6, 2, 4});
    const Tensors shares = rows.split_with_sizes({1, 3, 2});
    const auto batch_of = [](const at::Tensor& some, Net::Exit exit = Net::kNowhere) {
      return Batch{some, torch::tensor(int{exit})};
    };
    const auto course = [&](const SharedRanks& team, Split split, bool recomputes, const std::vector<Batch>& batches) {
      Net net(ranks->device(), team, recomputes);
      SGD optimizer(net.named_parameters(), {.lr = 0.5});
      Trainer trainer(
          net, optimizer, [&](const Batch& batch) { return net.loss(batch); },
          with_ranks({}, team, split, {net.second.get()}));
      if (team) {
        EXPECT_ERROR(
            "not this batch",
            trainer.train_batch(batch_of(shares[team->rank()], team->rank() == 1 ? Net::kByThrowing : Net::kNowhere)));
      }
      trainer.fit(batches);
      return net.whole();
    };
    const at::Tensor& mine = shares[ranks->rank()];
    // Rank 2 has a whole batch, then none of its loss, then a NaN, and then no more data.
    std::vector<Batch> batches(4, batch_of(mine));
    if (ranks->rank() == 2) batches = {batch_of(mine), batch_of(mine, Net::kAtTheStart), batch_of(mine * NAN)};
    const Batch of_two = batch_of(rows.narrow(0, 0, 4));
    const NamedTensors alone = course(nullptr, Split::kNothing, false, {batch_of(rows), of_two, of_two, of_two});
    for (const Split split : kAllSplits)
      EXPECT_TENSORS(course(ranks, split, false, batches), alone, {.absolute = 1e-5});

    // A rank that leaves later has been in the statistics, which recomputing must not change.
    batches = {batch_of(mine, ranks->rank() == 0 ? Net::kBetweenTheNorms : Net::kNowhere),
               batch_of(mine, ranks->rank() == 1 ? Net::kAtTheEnd : Net::kNowhere)};
    const NamedTensors plain = course(ranks, Split::kNothing, false, batches);
    expect_same_on_all(*ranks, plain);
    EXPECT_EQ(plain["second_norm.num_batches_tracked"].item<int>(), 2);
    EXPECT_TENSORS(course(ranks, Split::kModulesToo, true, batches), plain, {.absolute = 1e-5});

    Net foreign(ranks->device(), nullptr);
    SGD optimizer(foreign.parameters());
    EXPECT_ERROR(
        "same ranks as its Trainer",
        Trainer(foreign, optimizer, [&](const Batch& batch) { return foreign.loss(batch); }, {.ranks = ranks}));
  });
}

// The four rows 0, 2, 10 and 12 have mean 6 and variance 26.
TEST_P(SyncNorm, WorksInAPlainLoopAndInFp16) {
  on_ranks(2, device(), [&](const SharedRanks& ranks) {
    SyncBatchNorm norm(nn::BatchNormOptions(1).eps(0), ranks);
    norm->to(ranks->device());
    const at::Tensor all = torch::tensor({0.0, 2.0, 10.0, 12.0}).view({4, 1}).requires_grad_();
    const at::Tensor expected =
        torch::batch_norm(all, {}, {}, {}, {}, /*training=*/true, 0, 1e-30, /*cudnn_enabled=*/false);
    expected.pow(3).sum().backward();
    const auto own = [&](const at::Tensor& of_all) { return of_all.detach().narrow(0, int64_t{2} * ranks->rank(), 2); };
    const at::Tensor rows = own(all).to(ranks->device()).clone().requires_grad_();
    const at::Tensor output = norm(rows);
    output.pow(3).sum().backward();
    EXPECT_TENSORS(output, (own(all) - 6) / std::sqrt(26), {.absolute = 1e-6});
    EXPECT_TENSORS(rows.grad(), own(all.grad()), {.absolute = 1e-6});
    EXPECT_NEAR(norm->running_var.item<double>(), 0.9 + (0.1 * 26 * 4 / 3), 1e-6);
    // Their squares are far beyond fp16.
    EXPECT_TENSORS(norm((rows * 4096).to(at::kHalf)), output.to(at::kHalf));
  });
}

TEST_P(SyncNorm, EachRankCanHaveARandomStreamThatARankWhichJoinsLaterGetsToo) {
  for (const int count : {2, 3}) {
    on_ranks(count, device(), [&](const SharedRanks& ranks) {
      ranks->seed_each_rank(7);
      Slope model(ranks->device());
      const at::Tensor drawn = torch::empty({count}, ranks->device());
      const auto loss = [&](const Batch& batch) {
        ranks->collectives().all_gather(drawn, torch::rand({1}, ranks->device())).wait();
        return model.loss(batch);
      };
      // With a window that stays open, no other collective is under way.
      Trainer trainer(model, model.optimizer, loss, {.accumulate = 9, .ranks = ranks});
      if (count == 3) trainer.load(scratch / "run");
      trainer.train_batch(Slope::batches(1)[0]);
      trainer.save(scratch / "run");
      EXPECT_EQ(drawn.eq(drawn.unsqueeze(1)).sum().item<int>(), count);
    });
  }
}

TEST(DroppingTheLastBatch, LeavesWholeBatchesAndOtherRowsEachEpoch) {
  const Sampler sampler(9, {.batch_size = 4, .drop_last = true});
  EXPECT_EQ(sampler.batches([](const at::Tensor& rows) { return Batch{rows}; }).size(), 2);
  const at::Tensor uses = torch::zeros({9});
  for (int epoch = 0; epoch < 6; ++epoch) {
    const at::Tensor in_epoch = torch::stack(sampler.rows_of_epoch(epoch)).flatten().bincount({}, 9);
    EXPECT_EQ(in_epoch.eq(1).sum().item<int>(), 8);
    uses.add_(in_epoch);
  }
  EXPECT_GT(uses.min().item<int>(), 0);
  EXPECT_ERROR("at most the 3 rows with drop_last", Sampler(3, {.batch_size = 4, .drop_last = true}));
}

}  // namespace
}  // namespace ampguard::testing
