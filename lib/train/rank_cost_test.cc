// Tests on several ranks what device_cost_test.cc tests in one process.
#include <torch/torch.h>

#include <thread>

#include "ampguard/testing/device_cost.h"
#include "ampguard/testing/rank_training.h"

namespace ampguard::testing {
namespace {

// The forward pass changes these buffers, which cover each way of being merged.
struct Counting : Blocks {
  Counting(int count, at::Device device) : Blocks(count, device) {
    for (int block = 0; block < count; ++block) {
      const auto holder = register_module(c10::str("holder", block), std::make_shared<torch::nn::Module>());
      counters.push_back(holder->register_buffer("seen", torch::zeros({2}, at::device(device).dtype(at::kLong))));
      counters.push_back(holder->register_buffer("averaged", torch::zeros({2}, device)));
      holder->register_buffer("mask", torch::ones({4}, device));
    }
  }
  Loss counted_loss(const Batch& batch) {
    for (const at::Tensor& counter : counters) counter.add_(1);
    return loss(batch);
  }
  Trainer trainer(torch::optim::Optimizer& optimizer, TrainerOptions options, const SharedRanks& ranks, Split split) {
    options.buffers = {{"seen", BufferRule::kSum}, {"averaged", BufferRule::kMean}};
    return {*this, optimizer, [this](const Batch& batch) { return counted_loss(batch); },
            with_ranks(options, ranks, split, {layers.get()})};
  }

  Tensors counters;
};

void on_each_setup(at::Device device, const std::function<void(const SharedRanks&, Split, bool stock)>& body) {
  on_ranks(2, device, [&](const SharedRanks& ranks) {
    for (const Split split : kAllSplits) {
      SCOPED_TRACE(c10::str("split ", static_cast<int>(split)));
      body(ranks, split, false);
    }
    SCOPED_TRACE("stock");
    body(ranks, Split::kNothing, true);
  });
}

class RankCost : public SimulatedTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(RankCost);

TEST_P(RankCost, AMicroBatchWaitsOnceAndAStepTwice) {
  on_each_setup(device(), [](const SharedRanks& ranks, Split split, bool stock) {
    ASSERT_EQ(ranks->collectives().engine(), "NCCL");
    for (const int64_t accumulate : {1, 2}) {
      Counting model(2, ranks->device());
      const auto optimizer = optimizer_for(model, stock);
      Trainer trainer =
          model.trainer(*optimizer, {.accumulate = accumulate, .scaler = {{.init_scale = 4}}}, ranks, split);
      for (int index = 0; index < 6; ++index) {
        const Batch batch = batch_of(ranks->device(), 3, 1, 1, index == 3 && ranks->rank() == 1 ? INFINITY : 1);
        // A model this small has its whole weights compared before each step.
        EXPECT_EQ(count_of(simulator::waits, [&] { trainer.train_batch(batch); }),
                  (index + 1) % accumulate == 0 ? (split == Split::kModulesToo ? 2 : 3) : 1)
            << index << " " << accumulate;
      }
      EXPECT_EQ(trainer.applied_steps(), (6 / accumulate) - 1);
      EXPECT_TENSORS(model.counters[0], torch::full({2}, 2 * (6 - accumulate)));
    }
  });
}

TEST_P(RankCost, ItsLaunchesDoNotGrowWithTheModel) {
  on_each_setup(device(), [](const SharedRanks& ranks, Split split, bool stock) {
    const auto launches_with = [&](int blocks) {
      Counting model(blocks, ranks->device());
      model.transpose_in_memory();
      const Batch batch = batch_of(ranks->device());
      const int64_t of_the_model = count_of(simulator::launches, [&] { model.counted_loss(batch).mean.backward(); });
      const auto optimizer = stock ? std::make_unique<Idle>(model) : optimizer_for(model, false);
      Trainer trainer = model.trainer(*optimizer, {.accumulate = 2}, ranks, split);
      const int64_t all = count_of_second_window(simulator::launches, trainer, batch);
      EXPECT_EQ(trainer.applied_steps(), 2);
      return all - (2 * of_the_model);
    };
    const int64_t of_small = launches_with(2);
    // A table of gradients is sent only if they have moved.
    EXPECT_LE(launches_with(12), of_small + 1);
  });
}

class RanksOnGpus : public CudaTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(RanksOnGpus);

// `rare` has a gradient only from bad batches, so weight decay would show if it were stepped on their account.
struct WithRarePart : Blocks {
  explicit WithRarePart(at::Device device) : Blocks(2, device) { to(device); }
  std::optional<Loss> noisy_loss(const Batch& batch) {
    if (batch.empty()) return std::nullopt;
    Loss usual = loss({batch[0] + torch::rand_like(batch[0]), batch[1], batch[2]});
    if (batch.size() == 3) return usual;
    const Gathered weights(*rare);
    return Loss(usual.mean + (rare(batch[0]).sum() * batch[1]), usual.count);
  }

  torch::nn::Linear rare = register_module("rare", torch::nn::Linear(3, 1));
};

TEST_P(RanksOnGpus, LeaveOutEachKindOfBadBatchOnAnyRank) {
  on_each_setup(device(), [](const SharedRanks& ranks, Split split, bool stock) {
    for (const int64_t accumulate : {1, 2}) {
      torch::manual_seed(1);
      WithRarePart model(ranks->device());
      const at::Tensor rare_at_first = model.rare->weight.detach().clone();
      const std::unique_ptr<torch::optim::Optimizer> optimizer =
          stock ? optimizer_for(model, true)
                : std::make_unique<AdamW>(model.named_parameters(), AdamWOptions{.lr = 0.1});
      const TrainerOptions options{.accumulate = accumulate, .scaler = {{.init_scale = 4, .growth_interval = 2}}};
      Trainer trainer(
          model, *optimizer, [&](const Batch& batch) { return model.noisy_loss(batch); },
          with_ranks(options, ranks, split, {model.layers.get(), model.rare.get()}));
      torch::manual_seed(ranks->rank());
      // The letters stand for a good batch, a NaN loss, an infinite variance, an overflow in backward, and no loss.
      const std::vector<std::string> iterations = {"gg", "gn", "gn", "vg", "nv", "go", "-n", "-g", "ng"};
      for (int64_t index = 0; index < std::ssize(iterations) * accumulate; ++index) {
        const char kind = iterations[index % iterations.size()][ranks->rank()];
        Batch batch = batch_of(ranks->device(), 3 + ranks->rank(), kind == 'v' ? 1e20 : 1, kind == 'n' ? NAN : 1,
                               kind == 'o' ? INFINITY : 1);
        if (kind == 'n') batch.emplace_back();
        const BatchResult result = trainer.train_batch(kind == '-' ? Batch() : batch);
        EXPECT_EQ(result.status == BatchStatus::kUsed, kind == 'g' || kind == 'o') << index;
      }
      EXPECT_GT(trainer.applied_steps(), 4);
      const Gathered weights(model);
      EXPECT_TENSORS(model.rare->weight, rare_at_first);
      expect_same_on_all(*ranks, state_of(model));
    }
  });
}

TEST_P(RanksOnGpus, TakeNoStepOnWeightsThatDiffer) {
  on_each_setup(device(), [](const SharedRanks& ranks, Split split, bool stock) {
    WithRarePart model(ranks->device());
    const auto optimizer = optimizer_for(model, stock);
    Trainer trainer(model, *optimizer, model.loss_function(), with_ranks({}, ranks, split, {model.layers.get()}));
    const Batch batch = batch_of(ranks->device());
    trainer.train_batch(batch);
    // The values move by one unit in the last place, in opposite directions.
    if (ranks->rank() == 1) {
      model.rare->weight.detach().view(at::kInt)[0][0].add_(1);
      model.rare->bias.detach().view(at::kInt)[0].sub_(1);
    }
    const auto whole = [&] {
      const Gathered weights(model);
      return state_of(model);
    };
    const NamedTensors before = whole();
    EXPECT_ERROR("rank 1's 'rare.weight' is no longer rank 0's", trainer.train_batch(batch));
    EXPECT_TENSORS(whole(), before);
    EXPECT_EQ(trainer.applied_steps(), 1);
  });
}

TEST_P(RanksOnGpus, ABatchThatEndsWithNoStepLeavesNoCollectiveToTimeOut) {
  on_ranks(2, device(), [](const SharedRanks& ranks) {
    for (const bool weights_differ : {false, true}) {
      Blocks model(1, ranks->device());
      const auto optimizer = optimizer_for(model, false);
      Trainer trainer(model, *optimizer, model.loss_function(), with_ranks({}, ranks, Split::kNothing, {}));
      if (weights_differ) {
        model.parameters().front().detach().add_(ranks->rank());
        EXPECT_ERROR("is no longer rank 0's", trainer.train_batch(batch_of(ranks->device())));
      } else {
        EXPECT_FALSE(trainer.train_batch(batch_of(ranks->device(), 3, 1, NAN)).step->applied());
      }
      torch::cuda::synchronize();
      ranks->collectives().set_timeout(Seconds(0.01));
      std::this_thread::sleep_for(std::chrono::milliseconds(400));
      ranks->set_timeout(kRankTimeout);
    }
  });
}

}  // namespace
}  // namespace ampguard::testing
