// Tests that a run makes progress, or says why it does not.
#include <torch/torch.h>

#include <future>
#include <latch>

#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/slope.h"
#include "ampguard/testing/warnings.h"

namespace ampguard::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class Progress : public LibraryTest {
 protected:
  static constexpr BadBatchPolicy kSilent = BadBatchPolicy::kSilent;
  Slope model{device()};
  Warnings warnings;
};
AMPGUARD_RUN_ON_EACH_BACKEND(Progress);

// Every draw is met once, so the batches that fail are as many as a plain loop over the same numbers finds.
TEST_P(Progress, OneBadDrawCostsOneBatch) {
  const Scratch scratch;
  const auto is_bad = [&] { return torch::rand({}, device()).item<double>() < 0.3; };
  torch::manual_seed(3);
  int good = 0;
  for (int batch = 0; batch < 60; ++batch) good += is_bad() ? 0 : 1;
  for (const bool gives_back : {true, false}) {
    torch::manual_seed(3);
    const auto loss = [&](const Batch& batch) { return model.loss(batch) * (is_bad() ? NAN : 1); };
    Trainer trainer(model, model.optimizer, loss, {.on_bad_batch = kSilent, .give_back_random_numbers = gives_back});
    for (const Batch& batch : Slope::batches(60)) {
      trainer.train_batch(batch);
      trainer.save(scratch / "run");
      trainer.load(scratch / "run");
    }
    EXPECT_EQ(trainer.applied_steps(), good);
  }
}

TEST_P(Progress, DirtyBatchesInARowStillLeaveNoTrace) {
  const auto trained_on = [&](const std::vector<double>& values) {
    torch::manual_seed(3);
    Slope fresh(device());
    Trainer trainer(fresh, fresh.optimizer,
                    [&](const Batch& batch) { return fresh.loss(batch) * torch::rand({}, device()); },
                    {.on_bad_batch = kSilent});
    for (const double value : values) trainer.train_batch({torch::full({1}, value)});
    return fresh.value();
  };
  EXPECT_EQ(trained_on({1, NAN, NAN, NAN, 2, 4}), trained_on({1, 2, 4}));
}

TEST_P(Progress, ALossThatUsedTheScaleLowersIt) {
  for (const int64_t accumulate : {1, 20}) {
    std::optional<Trainer> trainer;
    const auto penalty = [&](const Batch& batch) {
      const at::Tensor inner = trainer->scaler().scale(torch::full({}, 8, device())).to(at::kHalf);
      return model.loss(batch) * inner / inner;
    };
    trainer.emplace(model, model.optimizer, penalty,
                    TrainerOptions{.precision = at::kHalf, .accumulate = accumulate, .on_bad_batch = kSilent});
    trainer->fit(Slope::batches(6 * accumulate));
    EXPECT_EQ(trainer->scaler().get_scale(), 4096);
    EXPECT_EQ(trainer->applied_steps(), 2);
  }
}

TEST_P(Progress, RetriesAreBounded) {
  int passes = 0;
  const auto loss = [&](const Batch& /*batch*/) {
    ++passes;
    return (model.weight * 0).sqrt().sum();
  };
  Trainer trainer(model, model.optimizer, loss, {.scaler = {{.backoff_factor = 0.9999}}, .retry_overflow = true});
  EXPECT_FALSE(trainer.train_batch({}).step->applied());
  EXPECT_EQ(passes, 1 + 256);
}

TEST_P(Progress, ALongRunOfNoStepsSaysWhy) {
  Trainer trainer(model, model.optimizer, [](const Batch& /*batch*/) { return std::nullopt; },
                  {.on_bad_batch = kSilent});
  EXPECT_ERROR("fit() has applied no step", trainer.fit(Slope::batches(100)));
  EXPECT_THAT(
      warnings.messages,
      ElementsAre(HasSubstr("50 windows in a row have applied no step. The last batch was left out: it has no loss"),
                  HasSubstr("100 windows")));
}

TEST_P(Progress, LikelyMistakesAreNamed) {
  Slope other(device());
  torch::optim::StepLR foreign(model.optimizer, 1);
  EXPECT_ERROR("another optimizer", Trainer(other, other.optimizer, other.loss_function(), {.scheduler = &foreign}));
  EXPECT_EQ(other.optimizer.param_groups()[0].options().get_lr(), 1);
  Trainer detached(model, model.optimizer, [&](const Batch& batch) { return model.loss(batch).detach(); });
  EXPECT_ERROR("the loss has no graph", detached.train_batch(Slope::batches(1)[0]));
}

TEST_P(Progress, CountsNeedNotBeWhole) {
  const Scratch scratch;
  const auto loss = [&](const Batch& batch) { return Loss(model.loss(batch), batch[0][1].item<double>()); };
  Trainer trainer(model, model.optimizer, loss, {.accumulate = 2});
  EXPECT_EQ(trainer.train_batch({torch::tensor({4.0, 0.125})}).count, 1);
  trainer.save(scratch / "run");
  trainer.load(scratch / "run");
  trainer.train_batch({torch::tensor({8.0, 0.375})});
  EXPECT_EQ(model.value(), -7);
  EXPECT_EQ(trainer.validate(std::vector<Batch>{{torch::tensor({4.0, 0.25})}, {torch::tensor({0.0, 1.75})}})
                .metrics.at("loss"),
            -3.5);
  EXPECT_ERROR("count must be finite and at least 0", trainer.train_batch({torch::tensor({1.0F, NAN})}));
}

TEST(Anomalies, TrainersOnTwoThreadsLeaveLibTorchsModeAsItWas) {
  const torch::autograd::DetectAnomalyGuard anomaly_mode;
  std::latch both_inside(2);
  std::latch first_is_done(1);
  const auto train = [&](bool first) {
    Slope model(at::kCPU);
    const auto overflowing = [&](const Batch& /*batch*/) {
      both_inside.arrive_and_wait();
      if (!first) first_is_done.wait();
      return (model.weight * 0 * 1e35).sum();
    };
    return Trainer(model, model.optimizer, overflowing, {.precision = at::kHalf}).train_batch({}).status;
  };
  std::future<BatchStatus> second = std::async(std::launch::async, train, false);
  EXPECT_EQ(train(true), BatchStatus::kUsed);
  first_is_done.count_down();
  EXPECT_EQ(second.get(), BatchStatus::kUsed);
  EXPECT_TRUE(torch::autograd::AnomalyMode::should_check_nan());
}

}  // namespace
}  // namespace ampguard::testing
