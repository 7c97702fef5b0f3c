// Tests what a Trainer counts, and what it still has to do when a run is broken off and goes on.
#include <torch/torch.h>

#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/slope.h"
#include "ampguard/testing/warnings.h"

namespace ampguard::testing {
namespace {

using ::testing::ElementsAre;

Batch batch_of(double gradient, int64_t rows = 1) { return {torch::full({rows}, gradient)}; }

// The callback throws "once" at its nth call.
auto failing_at(int call) {
  return [left = std::make_shared<int>(call)](const auto&... /*anything*/) { TORCH_CHECK(--*left != 0, "once"); };
}

class Bookkeeping : public LibraryTest {
 protected:
  Trainer trainer_with(const TrainerOptions& options = {}) {
    return {model, model.optimizer, model.loss_function(), options};
  }

  Slope model{device()};
  Scratch scratch;
  Warnings warnings;
};
AMPGUARD_RUN_ON_EACH_BACKEND(Bookkeeping);

TEST_P(Bookkeeping, AStepsLossIsTheMeanOverTheBatchesThatWereUsed) {
  std::optional<double> loss;
  const auto loss_function = [&](const Batch& batch) {
    return Loss(model.weight.sum() + batch[0][0].item<double>(), batch[0].size(0));
  };
  Trainer trainer(
      model, model.optimizer, loss_function,
      {.accumulate = 3, .callbacks = {.on_step = [&](const StepResult& step) { loss = step.progress().loss; }}});
  EXPECT_EQ(trainer.fit(std::vector{batch_of(2, 1), batch_of(NAN), batch_of(6, 3)}).at(0).batches_left_out, 1);
  EXPECT_EQ(loss, 5);
}

TEST_P(Bookkeeping, NoGradientOutlastsAStep) {
  const at::Tensor untrained = model.register_parameter("untrained", torch::zeros({1}, device()));
  Trainer(model, model.optimizer, [&](const Batch& batch) {
    return model.loss(batch) + untrained.sum();
  }).train_batch(batch_of(1));
  EXPECT_FALSE(untrained.grad().defined());
}

TEST_P(Bookkeeping, SparseNarrowGradientsAreSummedInFp32) {
  const at::Tensor table =
      model.register_parameter("table", torch::zeros({2, 1}, at::device(device()).dtype(at::kBFloat16)));
  SGD optimizer({{"table", table}}, {.lr = 1});
  const auto loss = [&](const Batch& batch) {
    const at::Tensor row = torch::ones({1}, at::device(device()).dtype(at::kLong));
    return Loss(torch::embedding(table, row, -1, false, /*sparse=*/true).sum() * batch[0].item<double>(), 3);
  };
  Trainer(model, optimizer, loss, {.accumulate = 2}).fit(std::vector{batch_of(1), batch_of(255)});
  EXPECT_TENSORS(optimizer.master_weights()["table"], torch::tensor({{0.0}, {-128.0}}), {.absolute = 1e-4});
}

TEST_P(Bookkeeping, CallsOutOfPlaceAreRefused) {
  EXPECT_ERROR("max_steps", trainer_with().fit(Slope::batches(1), {.max_steps = 0}));
  std::optional<Trainer> trainer;
  trainer.emplace(model, model.optimizer, [&](const Batch& batch) {
    trainer->finish_data();
    return model.loss(batch);
  });
  EXPECT_ERROR("finish_data() from the loss function", trainer->train_batch(batch_of(1)));
}

TEST_P(Bookkeeping, AMissedOnStepIsCalledByTheNextCall) {
  for (const bool by_fit : {false, true}) {
    int calls = 0;
    Trainer trainer = trainer_with(
        {.callbacks = {.on_batch = failing_at(1), .on_step = [&](const StepResult& /*step*/) { ++calls; }}});
    EXPECT_ERROR("once", trainer.train_batch(batch_of(1)));
    EXPECT_EQ(calls, 0);
    by_fit ? static_cast<void>(trainer.fit(Slope::batches(1), {.max_steps = 1}))
           : static_cast<void>(trainer.finish_window());
    EXPECT_EQ(calls, 1);
  }
}

TEST_P(Bookkeeping, AShortWindowCanStallTheRun) {
  Trainer trainer(model, model.optimizer, [&](const Batch& /*batch*/) { return model.weight.sqrt().sum(); },
                  {.accumulate = 2, .scaler = GradScalerOptions{.init_scale = 1, .max_overflows_at_floor = 1}});
  trainer.train_batch(batch_of(1));
  EXPECT_THROW(trainer.finish_window(), StalledError);
}

TEST_P(Bookkeeping, MaxStepsIsGivenUpAfterFiftyIdleWindows) {
  int batches = 0;
  Trainer trainer(
      model, model.optimizer,
      [&](const Batch& batch) {
        TORCH_CHECK(++batches < 100, "it goes on for ever");
        return model.loss(batch) + NAN;
      },
      {.on_bad_batch = BadBatchPolicy::kSilent, .max_non_finite_losses = 1000, .give_back_random_numbers = false});
  EXPECT_ERROR("max_steps cannot be reached", trainer.fit(Slope::batches(10), {.max_steps = 1}));
  EXPECT_EQ(batches, 50);
}

TEST_P(Bookkeeping, AnEpochGoesOnOnlyWithTheDataThatItBeganWith) {
  const auto broken_off = [&](const std::vector<Batch>& batches) {
    Trainer trainer = trainer_with();
    trainer.fit(batches, {.max_steps = 2});
    return trainer;
  };
  EXPECT_ERROR("the data has fewer", broken_off(Slope::batches(3)).fit(Slope::batches(1)));
  EXPECT_ERROR("at the old batch size", broken_off(Slope::batches(3, 2)).fit(Slope::batches(3, 4)));
  const std::vector uneven = {batch_of(1, 1), batch_of(1, 2), batch_of(1, 3)};
  EXPECT_EQ(broken_off(uneven).fit(uneven).at(0).steps_applied, 3);
}

TEST_P(Bookkeeping, ASourceThatFailsWhileItIsPassedOverLeavesTheGenerator) {
  Trainer trainer = trainer_with();
  trainer.fit(Slope::batches(3), {.max_steps = 2});
  torch::manual_seed(5);
  const at::Tensor next = torch::rand({1});
  torch::manual_seed(5);
  EXPECT_ERROR("once", trainer.fit(Batches(failing_at(1))));
  EXPECT_TENSORS(torch::rand({1}), next);
}

TEST_P(Bookkeeping, ATrainerInACheckpointDoesNotGoBackToItsLoad) {
  at::Tensor drawn;
  Trainer trainer(model, model.optimizer, [&](const Batch& batch) {
    drawn = torch::rand({1});
    return model.loss(batch);
  });
  Checkpoint checkpoint;
  checkpoint.add("trainer", trainer).save(scratch / "run");
  const Tensors draws = {torch::rand({1}), torch::rand({1})};
  checkpoint.load(scratch / "run");
  EXPECT_TENSORS(torch::rand({1}), draws[0]);
  trainer.fit(Slope::batches(1));
  EXPECT_TENSORS(drawn, draws[1]);
}

TEST_P(Bookkeeping, AnEpochIsValidatedBeforeItsSchedulerSteps) {
  Schedule halving(model.optimizer, [](int64_t step) { return std::exp2(-step); });
  std::vector<int64_t> seen;
  trainer_with({.scheduler = &halving,
                .schedule_by = ScheduleBy::kEpoch,
                .callbacks = {.on_validation =
                                  [&](const ValidationResult& /*result*/) { seen.push_back(halving.steps_taken()); }}})
      .fit(Slope::batches(1), {.epochs = 2, .validation = Slope::batches(1)});
  EXPECT_THAT(seen, ElementsAre(0, 1));
}

TEST_P(Bookkeeping, AnEpochJoinsTheAverageOnceAndAFinishedRunKeepsItsFile) {
  Trainer trainer = trainer_with({.swa = SwaOptions{}, .callbacks = {.on_validation = failing_at(1)}});
  FitOptions options = {.epochs = 2,
                        .validation = Slope::batches(1),
                        .validate_with = {.weights = Weights::kSwa},
                        .save_to = scratch / "run"};
  EXPECT_ERROR("once", trainer.fit(Slope::batches(1), options));
  trainer.fit(Slope::batches(1), options);
  EXPECT_EQ(model.value(), -1.5);
  const std::string with_live_weights = contents_of(scratch / "run");
  options.resume = true;
  trainer.fit(Slope::batches(1), options);
  EXPECT_TRUE(contents_of(scratch / "run") == with_live_weights);
}

TEST_P(Bookkeeping, TheAverageIsValidatedWithStatisticsOfItsOwn) {
  torch::nn::BatchNorm1d norm =
      model.register_module("norm", torch::nn::BatchNorm1d(torch::nn::BatchNormOptions(1).affine(false)));
  norm->to(device());
  const auto loss = [&](const Batch& batch) { return model.weight.sum() * 0 + norm(batch[0].to(device())).mean(); };
  const std::vector<Batch> batches = {{torch::tensor({{9.0F}, {11.0F}})}};
  Trainer trainer(model, model.optimizer, loss, {.swa = SwaOptions{}});
  FitOptions options = {.validation = batches, .validate_every = 1, .validate_with = {.weights = Weights::kSwa}};
  EXPECT_ERROR("refresh_batch_norm_on", trainer.fit(batches, options));
  options.validate_every = 0;
  // With the live statistics, whose mean has only reached 1, the loss would be above 8.
  EXPECT_NEAR(trainer.fit(batches, options).at(0).validation.value().metrics.at("loss"), 0, 1e-6);
}

TEST_P(Bookkeeping, RanksShardEarlierStateAndTakePartInEachOthersLastBatches) {
  on_ranks(2, device(), [](const SharedRanks& ranks) {
    torch::nn::Module model;
    const at::Tensor weight = model.register_parameter("weight", torch::zeros({4}, ranks->device()));
    const at::Tensor gradient = torch::tensor({1.0F, 2.0F, 3.0F, 4.0F}).to(ranks->device());
    SGD optimizer(model.named_parameters(), {.lr = 1, .momentum = 0.5});
    weight.mutable_grad() = gradient.clone();
    optimizer.step();
    {
      Trainer trainer(model, optimizer, [&](const Batch& /*batch*/) { return (weight * gradient).sum(); },
                      {.ranks = ranks, .sharded = true});
      for (int batch = 0; batch <= ranks->rank(); ++batch) trainer.train_batch(batch_of(1));
      trainer.finish_data();
      EXPECT_TENSORS(weight, gradient * -(1 + 1.5 + 1.75));
    }
    EXPECT_ERROR("stepped only by a Trainer", optimizer.step());
  });
}

TEST_P(Bookkeeping, ARetriedWindowMergesTheRanksBuffersAsAnyOther) {
  on_ranks(2, device(), [](const SharedRanks& ranks) {
    const auto buffers_from = [&](double scale) {
      Slope model(ranks->device());
      torch::nn::BatchNorm1d norm =
          model.register_module("norm", torch::nn::BatchNorm1d(torch::nn::BatchNormOptions(1).affine(false)));
      norm->to(ranks->device());
      const auto loss = [&](const Batch& batch) {
        return model.weight.to(at::kHalf).to(at::kFloat).sum() + norm(batch[0]).mean();
      };
      Trainer trainer(model, model.optimizer, loss,
                      {.scaler = GradScalerOptions{.init_scale = scale}, .retry_overflow = true, .ranks = ranks});
      EXPECT_TRUE(trainer.train_batch({torch::tensor({{0.0F}, {4.0F}}).to(ranks->device()) * (ranks->rank() + 1)})
                      .step->applied());
      return copies_of(model.named_buffers());
    };
    EXPECT_TENSORS(buffers_from(0x1p17), buffers_from(1));
  });
}

}  // namespace
}  // namespace ampguard::testing
