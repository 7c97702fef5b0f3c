#include <torch/torch.h>

#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/slope.h"
#include "ampguard/testing/warnings.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;
using ::testing::ElementsAre;

class RunControl : public LibraryTest {
 protected:
  Scratch scratch;
  Slope model{device()};
  const Batches four = Slope::batches(4);
  const Batches one = Slope::batches(1);
};
AMPGUARD_RUN_ON_EACH_BACKEND(RunControl);

TEST_P(RunControl, MaxStepsCountsAppliedStepsOverAsManyEpochsAsItTakes) {
  int epochs_reported = 0;
  Trainer trainer(model, model.optimizer, model.loss_function(),
                  {.on_bad_batch = BadBatchPolicy::kSilent,
                   .callbacks = {.on_epoch = [&](const EpochResult& /*epoch*/) { ++epochs_reported; }}});
  std::vector<Batch> with_dirt = Slope::batches(4);
  with_dirt[1] = {torch::full({1}, NAN)};
  const std::vector<EpochResult> epochs = trainer.fit(with_dirt, {.max_steps = 7});
  EXPECT_EQ(model.value(), -7);
  ASSERT_EQ(epochs.size(), 3);
  EXPECT_EQ(std::tuple(epochs[1].complete, epochs[2].complete, epochs[2].steps_applied, epochs_reported),
            std::tuple(true, false, 1, 2));
  EXPECT_ERROR("nothing to do", trainer.fit(with_dirt, {.max_steps = 7}));
  trainer.fit(with_dirt, {.max_steps = 9});
  EXPECT_EQ(std::tuple(model.value(), trainer.epochs_done(), epochs_reported), std::tuple(-9, 3, 3));
  trainer.fit(with_dirt, {.epochs = 4, .max_steps = 100});
  EXPECT_EQ(model.value(), -12);
  const Warnings quiet;
  EXPECT_THROW(trainer.fit(std::vector<Batch>{{}}, {.max_steps = 0}), c10::ValueError);
  Trainer idle(model, model.optimizer, [](const Batch& /*batch*/) { return std::nullopt; });
  EXPECT_ERROR("max_steps cannot be reached", idle.fit(four, {.max_steps = 1}));
}

struct Rows : torch::data::Dataset<Rows> {
  torch::data::Example<> get(size_t index) override {
    return {torch::full({2}, std::sin(index)), torch::full({1}, std::cos(index))};
  }
  std::optional<size_t> size() const override { return 14; }
};

// The stop comes from each callback, at each time that it is called, with a shuffling loader that has a worker.
TEST_P(RunControl, AStoppedRunGoesOnToWhereAnUnbrokenOneEnds) {
  const auto course = [&](std::optional<int> stop_at, bool through_the_file) {
    torch::manual_seed(4);
    nn::Sequential net(nn::Linear(2, 3), nn::Dropout(), nn::Linear(3, 1));
    net->to(device());
    AdamW optimizer(net->parameters(), {.lr = 0.1});
    ReduceOnPlateau plateau(optimizer, {.patience = 0, .threshold = 0.2});
    const auto loader = torch::data::make_data_loader(Rows(), torch::data::DataLoaderOptions(3).workers(1));
    std::optional<Trainer> trainer;
    int calls = 0;
    const auto maybe_stop = [&](const auto&... /*results*/) {
      if (calls++ == stop_at) trainer->stop();
    };
    const auto build = [&] {
      trainer.emplace(
          net, optimizer,
          [&](const Batch& batch) {
            return torch::mse_loss(net->forward(batch[0].to(device())), batch[1].to(device()));
          },
          TrainerOptions{
              .accumulate = 2,
              .scheduler = &plateau,
              .callbacks = {
                  .on_batch = maybe_stop, .on_step = maybe_stop, .on_epoch = maybe_stop, .on_validation = maybe_stop}});
    };
    FitOptions plan{.epochs = 2,
                    .validation = std::vector<Batch>{{torch::ones({2}), torch::ones({1})}},
                    .validate_every = 2,
                    .save_to = scratch / "run"};
    std::filesystem::remove(plan.save_to);
    build();
    trainer->fit(*loader, plan);
    EXPECT_TRUE(!stop_at || (calls > *stop_at && calls <= *stop_at + 4)) << calls;
    if (through_the_file) build();
    plan.resume = true;
    trainer->fit(*loader, plan);
    EXPECT_EQ(calls, 10 + 6 + 2 + 3);
    return contents_of(scratch / "run");
  };
  const std::string unbroken = course(std::nullopt, /*through_the_file=*/false);
  for (int stop_at = 0; stop_at < 21; ++stop_at) {
    for (const bool through_the_file : {false, true})
      EXPECT_TRUE(course(stop_at, through_the_file) == unbroken) << stop_at << through_the_file;
  }
}

// The weight is minus the step, so its distance from -6 is least at the third validation.
TEST_P(RunControl, KeepsTheBestAndStopsWhenPatienceRunsOutAcrossResumes) {
  std::vector<std::pair<int64_t, bool>> reported;
  for (int64_t limit = 3; limit < 30; limit += 3) {
    Slope fresh(device());
    const auto on_validation = [&](const ValidationResult& result) {
      reported.emplace_back(result.applied_steps, result.is_best);
    };
    Trainer trainer(fresh, fresh.optimizer, fresh.loss_function(),
                    {.callbacks = {.on_validation = on_validation}, .log = scratch / "log"});
    if (limit > 3) trainer.load(scratch / "run");
    trainer.fit(four, {.validation = one,
                       .max_steps = limit,
                       .validate_every = 2,
                       .validate_with = {
                           .function = [&](const Batch& /*batch*/) { return Metrics{{"offset", fresh.value() + 6}}; },
                           .summarize = [](Metrics& metrics) { metrics["nearness"] = -std::abs(metrics["offset"]); }},
                       .monitor = {.metric = "nearness", .higher_is_better = true, .patience = 3},
                       .save_best_to = scratch / "best",
                       .save_to = scratch / "run"});
    EXPECT_EQ(trainer.applied_steps(), std::min<int64_t>(limit, 12));
    EXPECT_EQ(trainer.best()->applied_steps, std::min<int64_t>(limit, 6));
  }
  EXPECT_THAT(reported,
              ElementsAre(std::pair(2, true), std::pair(3, true), std::pair(4, true), std::pair(6, true),
                          std::pair(8, false), std::pair(9, false), std::pair(10, false), std::pair(12, false)));
  EXPECT_EQ(read_checkpoint(scratch / "best")["model/weight"].item<double>(), -6);
  EXPECT_THAT(
      contents_of(scratch / "log"),
      ::testing::HasSubstr(
          R"({"event":"validation","applied_steps":4,"metrics":{"nearness":-2.0,"offset":2.0},"batches":1,"batches_left_out":0,"is_best":true})"));
}

TEST_P(RunControl, SavesEveryNSteps) {
  std::vector<double> saved;
  const auto look = [&](const StepResult& /*step*/) {
    saved.push_back(
        std::filesystem::exists(scratch / "run") ? read_checkpoint(scratch / "run")["model/weight"].item<double>() : 0);
  };
  Trainer trainer(model, model.optimizer, model.loss_function(), {.callbacks = {.on_step = look}});
  trainer.fit(four, {.epochs = 2, .save_to = scratch / "run", .save_every = 3});
  EXPECT_THAT(saved, ElementsAre(0, 0, 0, -3, -3, -3, -6, -6));
  EXPECT_EQ(read_checkpoint(scratch / "run")["model/weight"].item<double>(), -8);
  EXPECT_ERROR("save_every needs save_to", trainer.fit(four, {.save_every = 3}));
  EXPECT_ERROR("there is no folder", trainer.fit(four, {.epochs = 3, .save_to = scratch / "no/run"}));
  EXPECT_ERROR("need batches in `validation`", trainer.fit(four, {.monitor = {.patience = 1}}));
  EXPECT_ERROR("without enable_ema()",
               trainer.fit(four, {.validation = one, .validate_with = {.weights = Weights::kEma}}));
  EXPECT_ERROR("metric is 'accuracy', but the validation gave loss",
               trainer.fit(four, {.epochs = 3, .validation = one, .monitor = {.metric = "accuracy"}}));
}

TEST_P(RunControl, AValidationCannotWinByLeavingBatchesOut) {
  const Warnings quiet;
  BestSoFar best;
  const auto note = [&](double first, double second) {
    const ValidationResult result =
        validate(model, std::vector<Batch>{{torch::tensor(first)}, {torch::tensor(second)}}, [](const Batch& batch) {
          const auto loss = batch[0].item<double>();
          return loss == 0 ? std::nullopt : std::optional(Scores({{"loss", loss}}));
        });
    return std::pair(result.batches_left_out, best.note(result));
  };
  // A 0 gets no scores, and a NaN is dirt in the batch, which is no doing of the model's.
  EXPECT_EQ(note(NAN, NAN), std::pair(int64_t{2}, false));
  EXPECT_EQ(note(3, 0), std::pair(int64_t{1}, true));
  EXPECT_EQ(note(0, 2), std::pair(int64_t{1}, true));
  EXPECT_EQ(note(3, 9), std::pair(int64_t{0}, true));
  EXPECT_EQ(note(1, 0), std::pair(int64_t{1}, false));
  EXPECT_EQ(note(5, NAN), std::pair(int64_t{1}, true));
  EXPECT_EQ(best.best()->metrics.at("loss"), 5);
}

TEST_P(RunControl, ValidatesAveragedWeightsAndTrainsTheLiveOnes) {
  model.optimizer.enable_ema(0.5);
  Trainer trainer(model, model.optimizer, model.loss_function(), {.swa = SwaOptions{}});
  const std::vector<EpochResult> epochs = trainer.fit(
      one,
      {.epochs = 3, .validation = one, .validate_with = {.weights = Weights::kSwa}, .save_best_to = scratch / "best"});
  EXPECT_EQ(std::tuple(epochs[0].validation.value().metrics.at("loss"), epochs[1].validation.value().metrics.at("loss"),
                       epochs[2].validation.value().metrics.at("loss")),
            std::tuple(-1, -1.5, -2));
  EXPECT_EQ(model.value(), -2);
  trainer.load(scratch / "best");
  EXPECT_EQ(model.value(), -3);
  EXPECT_EQ(trainer.validate(one, {.weights = Weights::kEma}).metrics.at("loss"), -2.25);
  trainer.fit(one, {.epochs = 3, .validation = one, .validate_with = {.weights = Weights::kSwa}});
  EXPECT_EQ(std::pair(model.value(), trainer.average().count()), std::pair(-2.0, int64_t{3}));
}

TEST_P(RunControl, SwaIsValidatedWithTheStatisticsThatFitLeaves) {
  nn::Sequential net(nn::Linear(2, 2), nn::BatchNorm1d(2), nn::Linear(2, 1));
  net->to(device());
  SGD optimizer(net->parameters(), {.lr = 0.1});
  Trainer trainer(net, optimizer, [&](const Batch& batch) { return net->forward(batch[0]).square().mean(); },
                  {.swa = SwaOptions{}});
  const Batches data = std::vector<Batch>{{torch::randn({4, 2}, device())}, {torch::randn({4, 2}, device())}};
  FitOptions plan{.epochs = 3, .validation = data, .validate_every = 1, .validate_with = {.weights = Weights::kSwa}};
  EXPECT_ERROR("refresh_batch_norm_on", trainer.fit(data, plan));
  plan.validate_every = 0;
  const double last = trainer.fit(data, plan).back().validation.value().metrics.at("loss");
  EXPECT_EQ(last, trainer.validate(data).metrics.at("loss"));
}

TEST_P(RunControl, APausedRunWithSwaLeavesTheAverageAndGoesOnFromTheLiveWeights) {
  for (const bool through_the_file : {false, true}) {
    Slope own(device());
    Trainer trainer(own, own.optimizer, own.loss_function(), {.swa = SwaOptions{}});
    trainer.fit(four, {.max_steps = 10});
    EXPECT_EQ(own.value(), -(4 + 8) / 2);
    const NamedTensors copy = trainer.weights(Weights::kSwa);
    trainer.save(scratch / "run");
    if (through_the_file) trainer.load(scratch / "run");
    trainer.fit(four, {.max_steps = 12, .save_to = scratch / "run"});
    EXPECT_EQ(own.value(), -(4 + 8 + 12) / 3);
    EXPECT_EQ(std::pair(copy["weight"].item<double>(), read_checkpoint(scratch / "run")["model/weight"].item<double>()),
              std::pair(-6.0, -12.0));
    load_weights(own, {{"weight", torch::ones({1})}});
    trainer.train_batch(Slope::batches(1)[0]);
    EXPECT_EQ(own.value(), 0);
  }
}

TEST_P(RunControl, TheBatchThatIsReadAheadCostsNothingWhateverTheSourceDoesWithIt) {
  Trainer trainer(model, model.optimizer, model.loss_function());
  int readable = 2;
  const Batches rough([&](const Batches::Visitor& visit) {
    for (int index = 0; index < 5; ++index) {
      TORCH_CHECK(index < readable, "cannot read it");
      try {
        visit(Slope::batches(1)[0]);
      } catch (...) {
        continue;
      }
    }
  });
  trainer.fit(rough, {.max_steps = 2, .save_to = scratch / "run"});
  EXPECT_EQ(read_checkpoint(scratch / "run")["model/weight"].item<double>(), -2);
  EXPECT_ERROR("cannot read it", trainer.fit(rough, {.max_steps = 3}));
  readable = 5;
  EXPECT_FALSE(trainer.fit(rough, {.max_steps = 4}).back().complete);
  trainer.fit(rough);
  EXPECT_EQ(model.value(), -5);
}

TEST_P(RunControl, CallbacksAndTheLogGetEachStepsNumberLossRateAndTime) {
  WarmupConstant schedule(model.optimizer, {.warmup = 4});
  std::vector<StepProgress> reported;
  Trainer trainer(model, model.optimizer,
                  [&](const Batch& batch) { return Loss(model.weight.sum() + batch[0].numel(), batch[0].numel()); },
                  {.accumulate = 2,
                   .scheduler = &schedule,
                   .callbacks = {.on_step = [&](const StepResult& step) { reported.push_back(step.progress()); }},
                   .log = scratch / "log"});
  trainer.fit(std::vector<Batch>{{torch::ones({1})}, {torch::ones({3})}, {torch::ones({2})}});
  ASSERT_EQ(reported.size(), 2);
  EXPECT_EQ(std::tuple(reported[0].number, reported[0].loss, reported[0].rate), std::tuple(1, (1 + 9) / 4.0, 0.25));
  EXPECT_EQ(std::tuple(reported[1].number, reported[1].loss, reported[1].rate), std::tuple(2, 2 - 0.25, 0.5));
  EXPECT_GT(reported[1].seconds, 0);
  EXPECT_GE(reported[1].elapsed_seconds, reported[0].seconds + reported[1].seconds);
  EXPECT_THAT(contents_of(scratch / "log"), ::testing::HasSubstr(R"("loss":1.75,"rate":0.5,"seconds":)"));
  EXPECT_ERROR("only a step that a Trainer took", model.optimizer.last_step().progress());
}

TEST_P(RunControl, OneRankStopsAllWhateverTheirDataHolds) {
  on_ranks(2, device(), [&](const SharedRanks& ranks) {
    Slope mine(ranks->device());
    std::optional<Trainer> trainer;
    const auto stop_on_rank_1 = [&](const StepResult& step) {
      if (ranks->rank() == 1 && step.progress().number % 3 == 0) trainer->stop();
    };
    trainer.emplace(
        mine, mine.optimizer, mine.loss_function(),
        TrainerOptions{
            .on_bad_batch = BadBatchPolicy::kSilent, .callbacks = {.on_step = stop_on_rank_1}, .ranks = ranks});
    const Batches data = Slope::batches(ranks->rank() == 0 ? 4 : 1);
    const Batches held_out = std::vector<Batch>{{torch::full({1}, ranks->rank() == 0 ? 2 : NAN)}};
    for (const int64_t steps : {3, 6, 8}) {
      trainer->fit(data, {.validation = held_out, .max_steps = 8, .validate_every = 2, .save_to = scratch / "run"});
      EXPECT_EQ(std::pair(-mine.value(), trainer->epochs_done()), std::pair(static_cast<double>(steps), steps / 4));
    }
    EXPECT_EQ(
        std::tuple(trainer->best()->batches, trainer->best()->batches_left_out, trainer->best()->metrics.at("loss")),
        std::tuple(2, 1, -16));
    EXPECT_THROW(trainer->fit(data, {.max_steps = 20 + ranks->rank()}), RankError);
  });
}

TEST_P(RunControl, WhatEveryoneTypesFirstWorks) {
  nn::Linear net(2, 1);
  net->to(device());
  AdamW optimizer(net->parameters());
  Trainer trainer(net, optimizer, [&](const Batch& batch) {
    EXPECT_EQ(batch[1].sizes(), (at::IntArrayRef{7, 1}));
    return torch::mse_loss(net(batch[0].to(device())), batch[1].to(device()));
  });
  const auto loader = torch::data::make_data_loader(Rows(), 7);
  const auto stacking = torch::data::make_data_loader(Rows().map(torch::data::transforms::Stack<>()), 7);
  trainer.fit(Batches::from(loader), {.validation = *stacking});
  EXPECT_EQ(trainer.applied_steps(), 2);
  EXPECT_ERROR("Use a second loader",
               trainer.fit(*loader, {.validation = *loader, .max_steps = 3, .validate_every = 3}));
  Batch array[] = {{torch::ones({1}), torch::ones({1})}};
  Batches::from(array).for_each([](const Batch& batch) { EXPECT_EQ(batch.size(), 2); });
  const auto unlabelled = torch::data::make_data_loader(torch::data::datasets::TensorDataset(torch::ones({3, 2})), 3);
  Batches::from(*unlabelled).for_each([](const Batch& batch) { EXPECT_TENSORS(batch.at(0), torch::ones({3, 2})); });
}

}  // namespace
}  // namespace ampguard::testing
