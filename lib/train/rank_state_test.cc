// Whatever one rank holds or writes is treated as in one process, or is refused.
#include <torch/torch.h>

#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/slope.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;

at::Tensor from_all(Ranks& ranks, const at::Tensor& tensor) {
  const at::Tensor mine = tensor.detach().to(ranks.device()).flatten().contiguous();
  at::Tensor all = mine.new_empty({ranks.size(), mine.numel()});
  ranks.collectives().all_gather(all, mine).wait();
  return all;
}

class RankState : public LibraryTest {
 protected:
  Scratch scratch;
};
AMPGUARD_RUN_ON_EACH_BACKEND(RankState);

void expect_own_noise_and_a_shared_order(const SharedRanks& ranks) {
  torch::manual_seed(7);
  Slope model(ranks->device());
  Tensors orders;
  Tensors noise;
  const Batches data([&](const Batches::Visitor& visit) {
    orders.push_back(torch::randperm(16));
    visit({torch::ones({ranks->rank() + 1})});
  });
  const auto loss = [&](const Batch& batch) {
    noise.insert(noise.end(), {torch::rand({1}), torch::rand({1}, ranks->device()).cpu()});
    torch::rand_like(batch[0]);
    return model.loss(batch);
  };
  Trainer(model, model.optimizer, loss, {.ranks = ranks}).fit(data, {.epochs = 3});
  expect_same_on_all(*ranks, {{"orders", torch::stack(orders)}});
  EXPECT_EQ(
      std::get<0>(at::unique_consecutive(std::get<0>(from_all(*ranks, torch::cat(noise)).flatten().sort()))).numel(),
      12);
}

void expect_rank_0s_masters(const SharedRanks& ranks) {
  for (const bool stock : {false, true}) {
    Slope model(ranks->device());
    model.to(at::kBFloat16);
    torch::optim::SGD theirs(model.parameters(), 1);
    torch::optim::Optimizer& optimizer = stock ? static_cast<torch::optim::Optimizer&>(theirs) : model.optimizer;
    Checkpoint().add("optimizer", optimizer);
    if (ranks->rank() == 0) load_weights(model, {{"weight", torch::full({1}, 1 + 0x1p-12)}});
    Trainer(model, optimizer, model.loss_function(), {.ranks = ranks}).fit(Slope::batches(1));
    EXPECT_EQ(model.value(), 0x1p-12);
  }
}

void expect_a_bare_mean_to_be_weighed(const SharedRanks& ranks) {
  Slope model(ranks->device());
  Trainer(model, model.optimizer, model.loss_function(), {.ranks = ranks})
      .train_batch({ranks->rank() == 0 ? torch::zeros({3}) : torch::full({1}, 4.0)});
  EXPECT_EQ(model.value(), -1);
}

void expect_no_padding_in_before_step(const SharedRanks& ranks) {
  for (const int64_t width : {1, 3}) {
    nn::Module model;
    const at::Tensor weight = model.register_parameter("weight", torch::zeros({width}, ranks->device()));
    SGD optimizer(model.named_parameters(), {.lr = 1});
    const auto to_signs = [](const NamedTensors& gradients) { gradients["weight"].div_(gradients["weight"].abs()); };
    Trainer(model, optimizer, [&](const Batch& /*batch*/) { return weight.sum() * 2; },
            {.callbacks = {.before_step = to_signs}, .ranks = ranks, .sharded = true})
        .train_batch({});
    EXPECT_TENSORS(weight, -torch::ones({width}));
  }
}

TEST_P(RankState, IsAsInOneProcess) {
  on_ranks(2, device(), [](const SharedRanks& ranks) {
    expect_own_noise_and_a_shared_order(ranks);
    expect_rank_0s_masters(ranks);
    expect_a_bare_mean_to_be_weighed(ranks);
    expect_no_padding_in_before_step(ranks);
  });
}

TEST_P(RankState, AWriteToAWeightInTheForwardPassIsRefused) {
  on_ranks(2, device(), [](const SharedRanks& ranks) {
    Slope model(ranks->device());
    const auto initialises = [&](const Batch& batch) {
      const Gathered whole(model);
      model.weight.data().fill_(ranks->rank() + 1);
      return model.loss(batch);
    };
    EXPECT_ERROR("is no longer rank 0's",
                 Trainer(model, model.optimizer, initialises, {.ranks = ranks}).train_batch(Slope::batches(1)[0]));
    // On a GPU, only a write that autograd counts is seen.
    if (ranks->device().is_cpu()) {
      model.weight.data().zero_();
      Trainer wrapped(model, model.optimizer, initialises, with_ranks({}, ranks, Split::kModulesToo, {&model}));
      EXPECT_ERROR("leave this module out of `wrapped`", wrapped.train_batch(Slope::batches(1)[0]));
    }

    nn::Embedding table(nn::EmbeddingOptions(4, 3).max_norm(0.5));
    table->to(ranks->device());
    SGD optimizer(table->named_parameters());
    const auto loss = [&](const Batch& /*batch*/) {
      const Gathered whole(*table);
      return table(torch::tensor({0, 3}).to(ranks->device())).sum();
    };
    EXPECT_ERROR(
        "leave this module out of `wrapped`",
        Trainer(table, optimizer, loss, with_ranks({}, ranks, Split::kModulesToo, {table.get()})).train_batch({}));
  });
}

TEST_P(RankState, ACounterGetsWhatEachRankAddsInACallbackAndCanBeSet) {
  on_ranks(2, device(), [](const SharedRanks& ranks) {
    Slope model(ranks->device());
    const at::Tensor tokens = model.register_buffer("tokens", torch::zeros({}, ranks->device()));
    Trainer trainer(
        model, model.optimizer, model.loss_function(),
        {.on_bad_batch = BadBatchPolicy::kSilent, .ranks = ranks, .buffers = {{"tokens", BufferRule::kSum}}});
    const auto after_a_step = [&](double gradient = 1) {
      trainer.train_batch({torch::full({1}, gradient)});
      return tokens.item<double>();
    };
    tokens.add_(ranks->rank() + 1);
    EXPECT_EQ(after_a_step(), 3);
    tokens.add_(2);
    EXPECT_EQ(after_a_step(ranks->rank() == 0 ? NAN : 1), 7);
    tokens.zero_();
    EXPECT_EQ(after_a_step(), 0);
    load_weights(model, {{"tokens", torch::full({}, 50.0)}}, {.strict = false});
    EXPECT_EQ(after_a_step(), 50);
  });
}

// Rank 1 skips a block, and the layer that runs last was registered first.
TEST_P(RankState, SyncBatchNormLayersMayRunInAnyOrderThatTheRanksShare) {
  on_ranks(2, device(), [](const SharedRanks& ranks) {
    Slope model(ranks->device());
    SyncBatchNorm head = model.register_module("head", SyncBatchNorm(nn::BatchNormOptions(1), ranks));
    SyncBatchNorm block = model.register_module("block", SyncBatchNorm(nn::BatchNormOptions(1), ranks));
    model.to(ranks->device());
    const at::Tensor rows = torch::tensor({{0.0F}, {1.0F}}).to(ranks->device()) + (10 * ranks->rank());
    at::Tensor output;
    bool swaps = false;
    const auto loss = [&](const Batch& /*batch*/) {
      output = ranks->rank() == 0 ? head(rows + (0 * block(rows))) : swaps ? block(head(rows)) : head(rows);
      return output.sum() + model.weight.sum();
    };
    Trainer trainer(model, model.optimizer, loss, {.ranks = ranks});
    trainer.train_batch({});
    EXPECT_TENSORS(output, (rows - 5.5) / std::sqrt(25.25), {.absolute = 1e-5});
    EXPECT_EQ(head->num_batches_tracked.item<int64_t>(), 1);
    swaps = true;
    EXPECT_ERROR("in different orders", trainer.train_batch({}));
  });
}

TEST_P(RankState, ACheckpointHoldsWhatDiffersBetweenTheRanks) {
  on_ranks(2, device(), [&](const SharedRanks& ranks) {
    ranks->seed_each_rank(1);
    Slope model(ranks->device());
    Trainer(model, model.optimizer, model.loss_function(), {.ranks = ranks, .sharded = true}).fit(Slope::batches(1));
    int64_t place = 10 + ranks->rank();
    const Checkpoint checkpoint =
        Checkpoint().add("model", model).add("optimizer", model.optimizer).add("place", place);
    checkpoint.save(scratch / "run");
    const at::Tensor next = torch::rand({2});
    place = 0;
    checkpoint.load(scratch / "run");
    EXPECT_TENSORS(torch::rand({2}), next);
    EXPECT_EQ(place, 10 + ranks->rank());
    Slope alone(ranks->device());
    EXPECT_ERROR(
        "differed between the ranks",
        Checkpoint().add("model", alone).add("optimizer", alone.optimizer).add("place", place).load(scratch / "run"));
  });
}

TEST_P(RankState, BetterResultsAreStillTheBestOnFewerRanks) {
  on_ranks(2, device(), [&](const SharedRanks& ranks) {
    const auto best_step = [&](const SharedRanks& team, int64_t epochs) {
      Slope model(ranks->device());
      Trainer trainer(model, model.optimizer,
                      [&](const Batch& batch) { return model.weight.sum() * batch[0].mean().item<double>(); },
                      {.on_bad_batch = BadBatchPolicy::kSilent, .ranks = team});
      const at::Tensor dirty = torch::ones({8}).index_fill(0, torch::tensor({3}), NAN);
      if (!team) trainer.load(scratch / "run");
      trainer.fit(sampled(torch::ones({8}), 2, team),
                  {.epochs = epochs, .validation = sampled(dirty, 2, team), .monitor = {.patience = 2}});
      if (team) trainer.save(scratch / "run");
      return trainer.best()->applied_steps;
    };
    EXPECT_EQ(best_step(ranks, 1), 4);
    EXPECT_EQ(best_step(nullptr, 6), 24);
  });
}

}  // namespace
}  // namespace ampguard::testing
