#include <torch/torch.h>

#include <csignal>
#include <thread>

#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/slope.h"

namespace ampguard::testing {
namespace {

using ::testing::HasSubstr;

// Three ranks train and save after each step, and rank 1 calls `fail` in its third batch. `timeout` holds from that
// batch on, when CUDA and cuDNN have loaded all that a batch needs.
Job train_until(at::Device device, Split split, const std::function<void(const at::Tensor& loss)>& fail,
                Seconds timeout = kRankTimeout) {
  const Scratch scratch;
  Job job = launch_ranks(3, [&] {
    const SharedRanks ranks = join_ranks({.device = device.type(), .timeout = kRankTimeout});
    Tagger model(ranks->device());
    Adam optimizer(model.named_parameters());
    std::optional<Trainer> trainer;
    const auto loss = [&](const Batch& batch) {
      Loss result = model.loss(batch);
      if (trainer->applied_steps() < 2) return result;
      ranks->set_timeout(timeout);
      if (ranks->rank() == 1) fail(result.mean);
      return result;
    };
    const Callbacks save = {.on_step = [&](const StepResult& /*step*/) { trainer->save(scratch / "run"); }};
    trainer.emplace(model, optimizer, loss, with_ranks({.callbacks = save}, ranks, split, model.wrappable()));
    trainer->fit(sampled(Tagger::rows(30), 6, ranks));
  });
  EXPECT_FALSE(job.succeeded);
  EXPECT_FALSE(job.had_to_be_killed) << job.all_logs();
  Tagger model(device);
  Adam optimizer(model.named_parameters());
  Trainer resumed(model, optimizer, model.loss_function());
  resumed.load(scratch / "run");
  EXPECT_EQ(resumed.applied_steps(), 2);
  return job;
}

class RankFailures : public LibraryTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(RankFailures);

TEST_P(RankFailures, AnExceptionInBackwardReachesEveryRank) {
  const Job job = train_until(device(), Split::kModulesToo, [](const at::Tensor& loss) {
    loss.register_hook([](const at::Tensor& /*gradient*/) { throw std::runtime_error("planted"); });
  });
  EXPECT_THAT(job.logs[0], HasSubstr("rank 1 failed: planted"));
  EXPECT_THAT(job.logs[1], HasSubstr("uncaught: planted"));
  EXPECT_THAT(job.logs[2], HasSubstr("rank 1 failed: planted"));
}

TEST_P(RankFailures, ADeathEndsTheJob) {
  const Job job = train_until(device(), Split::kState, [](const at::Tensor& /*loss*/) { std::raise(SIGKILL); });
  EXPECT_THAT(job.launcher_log, HasSubstr("Killed")) << job.all_logs();
}

TEST_P(RankFailures, AStallEndsTheJob) {
  // No machine is too slow for this timeout: whichever call it ends is one that waits for rank 1, which makes no more.
  const auto stall = [](const at::Tensor& /*loss*/) { std::this_thread::sleep_for(std::chrono::hours(1)); };
  const Job job = train_until(device(), Split::kNothing, stall, Seconds(2));
  EXPECT_THAT(job.all_logs(), HasSubstr("is ending the job: timed out after 2 s"));
  EXPECT_THAT(job.logs[1], ::testing::Not(HasSubstr("timed out")));
}

TEST(RankFailure, ARankThatLeavesOrMakesAnotherCallIsNamed) {
  on_ranks(2, at::kCPU, [](const SharedRanks& ranks) {
    Tagger model(at::kCPU);
    SGD optimizer(model.named_parameters());
    Trainer trainer(model, optimizer, model.loss_function(), {.ranks = ranks});
    const Batch batch = {Tagger::rows(2)};
    if (ranks->rank() == 1) {
      EXPECT_ERROR("rank 1 is in finish_window(), but rank 0 is training on a batch", trainer.finish_window());
      return;
    }
    EXPECT_ERROR("but rank 1 is in finish_window()", trainer.train_batch(batch));
    EXPECT_ERROR("rank 1 has left", trainer.train_batch(batch));
    EXPECT_ERROR("rank 1 has left", ranks->barrier());
  });
}

TEST(RankFailure, RanksThatDifferAreToldAtTheStart) {
  on_ranks(3, at::kCPU, [](const SharedRanks& ranks) {
    const bool odd = ranks->rank() == 2;
    const auto start = [&](int64_t width, double rate, TrainerOptions options) {
      torch::nn::Linear model(width, 1);
      SGD optimizer(model->named_parameters(), {.lr = rate});
      options.ranks = ranks;
      Trainer trainer(*model, optimizer, [&](const Batch& batch) { return model(batch[0]).sum(); }, options);
      trainer.fit(std::vector<Batch>(1, {torch::ones({width})}), {.epochs = odd ? 2 : 1});
    };
    EXPECT_ERROR("rank 2 has parameter 'weight', Float[1, 3], where rank 0 has parameter 'weight', Float[1, 2]",
                 start(odd ? 3 : 2, 1, {}));
    EXPECT_ERROR("rank 2 has group 0 with lr = 0.5", start(2, odd ? 0.5 : 1, {}));
    EXPECT_ERROR("rank 2 has accumulate = 4", start(2, 1, {.accumulate = odd ? 4 : 1}));
    EXPECT_ERROR("accumulate must be at least 1", start(2, 1, {.accumulate = odd ? 0 : 1}));
    EXPECT_ERROR("rank 2 has sharded = 1", start(2, 1, {.sharded = odd}));
    EXPECT_ERROR("bucket_bytes must be at least 1", start(2, 1, {.bucket_bytes = odd ? 0 : 1}));
    EXPECT_ERROR("same epochs", start(2, 1, {}));

    Tagger model(at::kCPU);
    torch::optim::SGD stock(model.parameters(), 1);
    EXPECT_ERROR("only ampguard's", Trainer(model, stock, model.loss_function(), {.ranks = ranks, .sharded = true}));
    EXPECT_ERROR("need sharded", Trainer(model, stock, model.loss_function(), {.ranks = ranks, .wrapped = {&model}}));
  });
}

TEST(RankFailure, WhatStopsOneRankStopsAllAndTrainingCanGoOn) {
  on_ranks(2, at::kCPU, [](const SharedRanks& ranks) {
    torch::nn::Linear model(1, 1);
    SGD optimizer(model->named_parameters());
    const auto loss = [&](const Batch& batch) { return (model(batch[0]).square() * batch[0]).sqrt().sum(); };
    Trainer trainer(*model, optimizer, loss,
                    {.on_bad_batch = BadBatchPolicy::kStop, .detect_anomaly = true, .ranks = ranks});
    const auto train = [&](float second) {
      return trainer.train_batch({torch::full({1}, ranks->rank() == 1 ? second : 1)});
    };
    EXPECT_ERROR("batch 0 of rank 1 was left out: its loss is", train(-1));
    EXPECT_ERROR("batch 1 of rank 1 has a non-finite gradient even at scale 1", train(0));
    EXPECT_TRUE(train(2).step->applied());
    expect_same_on_all(*ranks, state_of(*model));
  });
}

TEST_P(RankFailures, RanksNeverDriftApartInSilence) {
  on_ranks(2, device(), [](const SharedRanks& ranks) {
    const Batch one = Slope::batches(1)[0];
    for (const bool sharded : {false, true}) {
      Slope model(ranks->device());
      Slope head(ranks->device());
      head.weight.data().fill_(ranks->rank() + 1);
      const auto loss = [&](const Batch& batch) { return model.loss(batch) + head.loss(batch); };
      Trainer trainer(model, model.optimizer, loss, {.ranks = ranks, .sharded = sharded});
      model.optimizer.add_group(head.named_parameters(), {}, "head.");
      trainer.train_batch(one);
      EXPECT_EQ(head.value(), 0);
      model.optimizer.set_group_options(1, {.lr = ranks->rank() + 1});
      EXPECT_ERROR("rank 1 has group 1 with lr = 2", trainer.train_batch(one));
      model.optimizer.set_group_options(1, {.lr = 1});
      model.weight.data() += ranks->rank();
      EXPECT_ERROR("rank 1's 'weight' is no longer rank 0's", trainer.train_batch(one));
    }
  });
}

TEST_P(RankFailures, AStockStepThatOnlySomeRanksTookStopsThemAll) {
  on_ranks(2, device(), [](const SharedRanks& ranks) {
    struct Failing : torch::optim::SGD {
      using SGD::SGD;
      at::Tensor step(LossClosure closure) override {
        TORCH_CHECK(!fails, "planted");
        return SGD::step(closure);
      }
      bool fails = false;
    };
    Slope model(ranks->device());
    Failing optimizer(model.parameters(), 1);
    optimizer.fails = ranks->rank() == 1;
    Trainer trainer(model, optimizer, model.loss_function(), {.ranks = ranks});
    EXPECT_ERROR("planted", trainer.fit(Slope::batches(2)));
    EXPECT_ERROR("goes no further", trainer.fit(Slope::batches(2)));
  });
}

TEST_P(RankFailures, AnErrorInOneRanksFusedStepIsToldToAllAndChangesNothing) {
  on_ranks(2, device(), [](const SharedRanks& ranks) {
    const at::Tensor weight = torch::ones({2}, at::device(ranks->device()).requires_grad(true));
    torch::nn::Module model;
    model.register_parameter("weight", weight);
    SGD optimizer(model.named_parameters(), {.lr = 0.25});
    bool fails = ranks->rank() == 1;
    const auto spoil = [&](const NamedTensors& /*gradients*/) {
      if (std::exchange(fails, false)) weight.mutable_grad() = torch::ones({3}, ranks->device());
    };
    Trainer trainer(model, optimizer, [&](const Batch& /*batch*/) { return weight.sum(); },
                    {.callbacks = {.before_step = spoil}, .ranks = ranks});
    EXPECT_ERROR("but its gradient is [3]", trainer.train_batch({}));
    EXPECT_TENSORS(weight, torch::ones({2}));
    trainer.train_batch({});
    EXPECT_TENSORS(weight, torch::full({2}, 0.75));
  });
}

}  // namespace
}  // namespace ampguard::testing
