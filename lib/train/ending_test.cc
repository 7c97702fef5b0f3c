// Tests how batches are weighed and scored, how fit() ends, and which mistakes of set-up it refuses.
#include <torch/torch.h>

#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/slope.h"
#include "ampguard/testing/warnings.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;
using ::testing::ElementsAre;

class Ending : public LibraryTest {
 protected:
  Trainer trainer_with(const TrainerOptions& options = {}) {
    return {model, model.optimizer, model.loss_function(), options};
  }

  Slope model{device()};
  Scratch scratch;
  Warnings quiet;
  std::vector<Batch> one = Slope::batches(1);
  std::vector<Batch> two = Slope::batches(2);
};
AMPGUARD_RUN_ON_EACH_BACKEND(Ending);

TEST_P(Ending, ABareMeanIsWeighedByItsRows) {
  const std::vector<Batch> unequal = {{torch::zeros({3})}, {torch::full({1}, 4.0)}};
  Trainer trainer = trainer_with({.accumulate = 2});
  trainer.fit(unequal);
  EXPECT_EQ(model.value(), -1);
  EXPECT_EQ(trainer.validate(unequal).metrics.at("loss"), -1);
  const auto mean = [](const Batch& batch) { return Metrics{{"mean", batch[0].mean().item<double>()}}; };
  EXPECT_EQ(validate(model, unequal, mean).metrics.at("mean"), 1);
}

TEST_P(Ending, AWindowThatIsRetriedAfterAnotherAccumulationIsStillAMean) {
  const auto loss = [&](const Batch& batch) {
    return model.weight.to(at::kHalf).sum().to(at::kFloat) * batch[0].item<double>();
  };
  TrainerOptions options{.accumulate = 4, .scaler = {{.init_scale = 16384}}, .retry_overflow = true};
  Trainer first(model, model.optimizer, loss, options);
  for (const double gradient : {1.0, 2.0}) first.train_batch({torch::full({1}, gradient)});
  first.save(scratch / "run");
  options.accumulate = 1;
  Trainer second(model, model.optimizer, loss, options);
  second.load(scratch / "run", {.other_accumulation = true});
  second.train_batch({torch::full({1}, 9.0)});
  EXPECT_NEAR(model.value(), -4, 1e-6);
}

TEST_P(Ending, EachMetricStandsAloneAndAModelsOwnInfinityIsItsScore) {
  const auto metrics_of = [&](const Metrics& second, double input) {
    const std::vector<Batch> batches = {{torch::zeros({1})}, {torch::full({1}, input)}};
    const auto score = [&](const Batch& batch) {
      return batch[0].item<double>() == 0 ? Metrics{{"loss", 1}, {"dice", 0.5}} : second;
    };
    return validate(model, batches, score).metrics;
  };
  EXPECT_EQ(metrics_of({{"loss", 3}, {"dice", NAN}}, 1), (Metrics{{"loss", 2}, {"dice", 0.5}}));
  EXPECT_EQ(metrics_of({{"loss", INFINITY}, {"dice", 1}}, 1), (Metrics{{"loss", INFINITY}, {"dice", 0.75}}));
  EXPECT_EQ(metrics_of({{"loss", INFINITY}}, NAN).at("loss"), INFINITY);
  EXPECT_TRUE(std::isnan(metrics_of({{"loss", NAN}, {"dice", 1}}, -INFINITY).at("loss")));
  EXPECT_EQ(metrics_of({{"loss", NAN}, {"dice", NAN}}, NAN), (Metrics{{"loss", 1}, {"dice", 0.5}}));
}

TEST_P(Ending, ADirtyRowThatMovesDoesNotStopAnImprovingRun) {
  int pass = 0;
  const Batches held_out([&](const Batches::Visitor& visit) {
    for (int place = 0; place < 8; ++place) visit({torch::full({1}, place == pass || place == 3 ? NAN : 1)});
    ++pass;
  });
  Trainer trainer = trainer_with();
  trainer.fit(one, {.epochs = 8, .validation = held_out, .monitor = {.patience = 2}});
  EXPECT_EQ(trainer.best()->metrics.at("loss"), -8);
}

TEST_P(Ending, HeldOutAndLeftOutRowsDoNotStayInAGrowingBuffer) {
  const at::Tensor bank = model.register_buffer("bank", torch::zeros({0}, device()));
  Trainer trainer(
      model, model.optimizer,
      [&](const Batch& batch) {
        bank.set_data(torch::cat({bank, batch[0].to(device()) * 2}));
        return model.loss(batch);
      },
      {.callbacks = {.veto = [](const Batch& batch, double /*loss*/) { return batch[0].item<double>() == 5; }}});
  trainer.fit(std::vector<Batch>{{torch::full({1}, 5.0)}, one[0]},
              {.epochs = 2, .validation = std::vector<Batch>(2, {torch::full({1}, 7.0)})});
  EXPECT_TENSORS(bank, torch::tensor({2.0, 2.0}));
}

TEST_P(Ending, AnAverageIsScoredWithItsParametersOutsideTheModel) {
  const at::Tensor margin = torch::zeros({}, device()).requires_grad_();
  model.optimizer.add_group({{"margin", margin}});
  Trainer trainer(model, model.optimizer, [&](const Batch& batch) { return model.loss(batch) + margin; },
                  {.swa = SwaOptions{}});
  EXPECT_EQ(trainer.fit(one, {.epochs = 3, .validation = one}).back().validation.value().metrics.at("loss"), -2 - 2);
}

TEST_P(Ending, FitEndsWithAValidationThatCostsNoPatience) {
  std::vector<int64_t> reported;
  Trainer trainer = trainer_with({.callbacks = {.on_validation = [&](const ValidationResult& result) {
                                    reported.push_back(result.applied_steps);
                                  }}});
  // The score gets worse with each step.
  FitOptions plan{.validation = std::vector<Batch>{{-torch::ones({1})}},
                  .max_steps = 3,
                  .monitor = {.patience = 2},
                  .save_best_to = scratch / "best"};
  EXPECT_EQ(trainer.fit(Slope::batches(4), plan).back().validation.value().metrics.at("loss"), 3);
  EXPECT_EQ(read_checkpoint(scratch / "best")["model/weight"].item<double>(), -3);
  for (const int64_t steps : {5, 6, 100}) {
    plan.max_steps = steps;
    trainer.fit(Slope::batches(4), plan);
  }
  EXPECT_THAT(reported, ElementsAre(3, 4, 5, 6, 8, 12));
  EXPECT_ERROR("out of patience", trainer.fit(Slope::batches(4), plan));
}

TEST_P(Ending, LimitsMeanWhatTheySay) {
  Trainer trainer = trainer_with();
  trainer.fit(two, {.epochs = 1, .max_steps = 100});
  EXPECT_EQ(model.value(), -2);
  trainer.finish_window();
  EXPECT_ERROR("has nothing to do", trainer.fit(two));
  trainer.fit(two, {.epochs = 2, .save_to = scratch / "run"});
  trainer.load(scratch / "run");
  EXPECT_ERROR("has nothing to do", trainer.fit(two));
  EXPECT_THAT(trainer.fit(two, {.epochs = 2}), ElementsAre());
  EXPECT_EQ(model.value(), -4);
}

TEST_P(Ending, ARunThatMakesNothingThrows) {
  const std::vector<Batch> dirty(3, {torch::full({1}, NAN)});
  EXPECT_THROW(trainer_with().fit(dirty, {.epochs = 2}), StalledError);
  EXPECT_ERROR("nothing was written to save_best_to",
               trainer_with().fit(one, {.validation = dirty, .save_best_to = scratch / "best"}));
}

TEST_P(Ending, AStopIsRememberedAndDoesNotWaitOutAValidation) {
  Trainer trainer = trainer_with();
  trainer.stop();
  trainer.fit(two);
  EXPECT_EQ(model.value(), 0);
  int scored = 0;
  FitOptions plan{.validation = Slope::batches(10), .save_to = scratch / "run"};
  plan.validate_with.function = [&](const Batch& /*batch*/) {
    if (++scored == 2) trainer.stop();
    return Metrics{{"loss", 1}};
  };
  EXPECT_FALSE(trainer.fit(two, plan).back().complete);
  EXPECT_EQ(std::pair(scored, trainer.best().has_value()), std::pair(2, false));
  trainer.load(scratch / "run");
  EXPECT_EQ(trainer.fit(two, plan).back().validation->batches, 10);
  EXPECT_EQ(model.value(), -2);
}

TEST_P(Ending, ALongerSwaRunGoesOnFromTheLiveWeights) {
  Trainer trainer = trainer_with({.swa = SwaOptions{}});
  trainer.fit(one, {.epochs = 4});
  EXPECT_EQ(model.value(), -2.5);
  trainer.fit(one, {.epochs = 8});
  EXPECT_EQ(model.value(), -4.5);
}

TEST_P(Ending, AGroupThatJoinsInAnEpochOfSwaGetsItsRateAtOnce) {
  Slope head(device());
  const auto add_head = [&](const StepResult& step) {
    if (step.progress().number == 1) model.optimizer.add_group(head.named_parameters(), {}, "head.");
  };
  const auto loss = [&](const Batch& batch) { return model.loss(batch) + head.loss(batch); };
  Trainer(model, model.optimizer, loss,
          {.swa = SwaOptions{.lr = 0.25, .anneal_epochs = 0}, .callbacks = {.on_step = add_head}})
      .fit(Slope::batches(3));
  EXPECT_EQ(std::pair(model.value(), head.value()), std::pair(-0.75, -0.5));
}

TEST_P(Ending, AnotherModelsOptimizerIsRefusedButOneForALossIsNot) {
  Slope other(device());
  EXPECT_ERROR("built for another model", Trainer(model, other.optimizer, model.loss_function()).fit(one));
  Trainer(model, other.optimizer, [&](const Batch& batch) { return model.loss(batch) + other.loss(batch); }).fit(one);
  EXPECT_EQ(std::pair(model.value(), other.value()), std::pair(0.0, -1.0));
}

TEST_P(Ending, EvalModeIsRefusedUnlessItIsMeant) {
  const auto forget_to_go_back = [&](const EpochResult& /*epoch*/) { model.eval(); };
  EXPECT_ERROR("in eval mode", trainer_with({.callbacks = {.on_epoch = forget_to_go_back}}).fit(one, {.epochs = 2}));
  trainer_with({.train_in_eval_mode = true}).fit(one);
  Trainer(model, model.optimizer, [&](const Batch& batch) {
    model.train();
    return model.loss(batch);
  }).fit(one);
  model.eval();
  model.register_module("head", nn::Dropout())->train();
  trainer_with().fit(one);
  EXPECT_EQ(model.value(), -4);
}

TEST_P(Ending, APlateauThatGetsNoMetricIsRefused) {
  ReduceOnPlateau plateau(model.optimizer);
  EXPECT_ERROR("gets no metric", trainer_with({.plateau = &plateau}).fit(one, {.epochs = 2}));
  EXPECT_EQ(model.value(), 0);
  EXPECT_ERROR("gets no metric", trainer_with({.scheduler = &plateau}).fit(one, {.max_steps = 9}));
  EXPECT_EQ(model.value(), -1);
  Trainer by_hand = trainer_with({.plateau = &plateau});
  for (const int64_t epochs : {1, 2}) plateau.step(*by_hand.fit(one, {.epochs = epochs}).back().loss);
  ReduceOnPlateau other(model.optimizer);
  trainer_with(
      {.callbacks = {.on_epoch = [&](const EpochResult& epoch) { other.step(*epoch.loss); }}, .plateau = &other})
      .fit(one, {.epochs = 2});
  EXPECT_EQ(model.value(), -5);
}

TEST_P(Ending, AnAssignedWeightIsRefusedButATiedOneIsNot) {
  nn::Sequential net(nn::Linear(1, 1), nn::Linear(1, 1));
  net->to(device());
  SGD optimizer(net->named_parameters());
  const auto train = [&] {
    Trainer(net, optimizer, [&](const Batch& batch) { return net->forward(batch[0].to(device())).sum(); }).fit(one);
  };
  at::Tensor& weight = net[1]->as<nn::Linear>()->weight;
  for (const bool requires_grad : {false, true}) {
    weight = torch::ones({1, 1}, device()).set_requires_grad(requires_grad);
    EXPECT_ERROR("in place of its parameter '1.weight'", train());
  }
  weight = net[0]->as<nn::Linear>()->weight;
  EXPECT_NO_THROW(train());
  model.weight = torch::ones({1}, device()).requires_grad_();
  EXPECT_ERROR("in place of its parameter 'weight'", trainer_with().fit(one));
}

TEST_P(Ending, AHeadThatWasReplacedByAssignmentIsRefusedInALaterFit) {
  nn::Linear head = model.register_module("head", nn::Linear(1, 3));
  model.to(device());
  SGD optimizer(model.named_parameters());
  Trainer trainer(model, optimizer, [&](const Batch& /*batch*/) { return head(model.weight).sum(); });
  trainer.fit(one);
  head = nn::Linear(1, 2);
  head->to(device());
  EXPECT_ERROR("in place of its parameter 'head.", trainer.fit(one, {.epochs = 2}));
}

TEST_P(Ending, AnAverageThatHasNotChangedCostsNoPatienceAndIsWhatTheBestFileHolds) {
  Trainer trainer = trainer_with({.swa = SwaOptions{}});
  trainer.fit(Slope::batches(4), {.epochs = 3,
                                  .validation = one,
                                  .validate_every = 1,
                                  .monitor = {.patience = 2},
                                  .save_best_to = scratch / "best"});
  EXPECT_EQ(std::pair(trainer.applied_steps(), trainer.best()->metrics.at("loss")), std::pair(int64_t{12}, -8.0));
  EXPECT_EQ(read_checkpoint(scratch / "best")["model/weight"].item<double>(), -8);
  trainer.load(scratch / "best");
  trainer.train_batch(one[0]);
  EXPECT_EQ(model.value(), -13);
}

TEST_P(Ending, AValidationThatSeedsItselfLeavesTheRunsNumbersAlone) {
  for (const uint64_t seed : {1, 2}) {
    torch::manual_seed(1);
    const at::Tensor expected = torch::stack({torch::rand({}), torch::rand({})})[1];
    torch::manual_seed(1);
    torch::rand({});
    validate(model, two, [&](const Batch& /*batch*/) {
      torch::manual_seed(seed);
      return Metrics{{"noise", torch::rand({3}).sum().item<double>()}};
    });
    EXPECT_TENSORS(torch::rand({}), expected);
  }
}

TEST_P(Ending, ACallbackThatTrainsAfterEachValidationDoesNotGoOnForEver) {
  std::optional<Trainer> trainer;
  trainer = trainer_with(
      {.callbacks = {.on_validation = [&](const ValidationResult& /*result*/) { trainer->train_batch(one[0]); }}});
  trainer->fit(two, {.validation = one, .validate_every = 1});
  EXPECT_EQ(model.value(), -5);
}

TEST(EndlessData, ThatGivesNoStepIsGivenUp) {
  Slope model(at::kCPU);
  const Warnings quiet;
  const Batches endless([](const Batches::Visitor& visit) {
    for (;;) visit({});
  });
  Trainer trainer(model, model.optimizer, [](const Batch& /*batch*/) { return std::nullopt; },
                  {.on_bad_batch = BadBatchPolicy::kSilent});
  EXPECT_ERROR("max_steps cannot be reached: 10000 windows", trainer.fit(endless, {.max_steps = 1}));
}

}  // namespace
}  // namespace ampguard::testing
