#include <torch/torch.h>

#include "ampguard/ampguard.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/reference.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/slope.h"

namespace ampguard::testing {
namespace {

using AnyOptimizer = torch::optim::Optimizer;
using Build = std::function<std::shared_ptr<Schedule>(AnyOptimizer&)>;

template <class Kind, class Options = WarmupOptions>
Build building(const Options& options) {
  return [options](AnyOptimizer& optimizer) { return std::make_shared<Kind>(optimizer, options); };
}

std::unique_ptr<AnyOptimizer> two_groups(bool stock) {
  const auto weight = [] { return Tensors{torch::ones({1}).requires_grad_()}; };
  std::unique_ptr<AnyOptimizer> optimizer = std::make_unique<SGD>(weight(), SGDOptions{.lr = 0.5, .momentum = 0.5});
  if (stock) optimizer = std::make_unique<torch::optim::SGD>(weight(), torch::optim::SGDOptions(0.5).momentum(0.5));
  optimizer->add_param_group(torch::optim::OptimizerParamGroup(weight()));
  optimizer->param_groups()[1].options().set_lr(0.125);
  return optimizer;
}

void expect_row(AnyOptimizer& optimizer, const Json& row) {
  auto& groups = optimizer.param_groups();
  EXPECT_NEAR(groups[0].options().get_lr(), row[0].get<double>(), 1e-14);
  EXPECT_NEAR(groups[1].options().get_lr(), row[1].get<double>(), 1e-14);
  EXPECT_NEAR(dynamic_cast<torch::optim::SGDOptions&>(groups[0].options()).momentum(), row[2].get<double>(), 1e-14);
}

// Each step is taken by a new optimizer and schedule, which have loaded the last one's state.
TEST(Schedules, GivePyTorchsRatesFromTheFirstStepAndAcrossALoad) {
  const Json expected = load_reference("schedules.json", kFromPython);
  const std::map<std::string, Build> builds = {
      {"cosine", building<WarmupCosine>({.warmup = 4, .steps = 20})},
      {"linear", building<WarmupLinear>({.warmup = 4, .steps = 14, .end_factor = 0.25})},
      {"constant", building<WarmupConstant>({.warmup = 4})},
      {"cosine_from_zero", building<WarmupCosine>({.warmup = 4, .steps = 20, .from_zero = true})},
      {"linear_from_zero", building<WarmupLinear>({.warmup = 4, .steps = 15, .from_zero = true})},
      {"function", building<Schedule>([](int64_t step) { return 1.0 / static_cast<double>(step + 2); })},
      {"step", building<StepDecay>(StepDecayOptions{.step_size = 3, .gamma = 0.5})},
      {"exponential", building<ExponentialDecay>(0.9)},
      {"one_cycle", building<OneCycle>(OneCycleOptions{.steps = 20})},
      {"three_phases", building<OneCycle>(OneCycleOptions{.steps = 20,
                                                          .max_lr = 2,
                                                          .pct_start = 0.22,
                                                          .linear = true,
                                                          .three_phase = true,
                                                          .cycle_momentum = false})}};
  for (const auto& [name, build] : builds) {
    for (const bool stock : {false, true}) {
      NamedTensors state;
      for (const Json& row : expected[name]) {
        SCOPED_TRACE(c10::str(name, " ", row.dump()));
        const auto optimizer = two_groups(stock);
        const auto schedule = build(*optimizer);
        if (!state.is_empty()) schedule->load_state_dict(state);
        expect_row(*optimizer, row);
        schedule->step();
        state = schedule->state_dict();
      }
    }
  }
}

TEST(Schedules, APlateauGivesPyTorchsRates) {
  const Json expected = load_reference("schedules.json", kFromPython);
  for (const auto& [name, options] :
       {std::pair("plateau", PlateauOptions{.factor = 0.5, .patience = 2, .cooldown = 1, .min_lr = 0.05}),
        std::pair(
            "plateau_max",
            PlateauOptions{.patience = 3, .higher_is_better = true, .threshold = 0.5, .relative_threshold = false})}) {
    const auto optimizer = two_groups(/*stock=*/false);
    NamedTensors state = ReduceOnPlateau(*optimizer, options).state_dict();
    for (size_t step = 0; const Json& row : expected[name]) {
      expect_row(*optimizer, row);
      ReduceOnPlateau plateau(*optimizer, options);
      plateau.load_state_dict(state);
      plateau.step(expected["metrics"][step++].get<double>() * (options.higher_is_better ? -1 : 1));
      state = plateau.state_dict();
    }
  }
}

TEST(Schedules, RefuseOptionsThatMakeNoSchedule) {
  const auto optimizer = two_groups(/*stock=*/true);
  EXPECT_ERROR("steps must be at least 100, but is 0", WarmupCosine(*optimizer, {.warmup = 100}));
  EXPECT_ERROR("factor at step 0 must be finite", Schedule(*optimizer, [](int64_t /*step*/) { return NAN; }));
  EXPECT_ERROR("factor must be at least 0 and below 1", ReduceOnPlateau(*optimizer, {.factor = 1}));
  torch::optim::Adagrad adagrad({torch::ones({1})});
  EXPECT_ERROR("cycle_momentum = false", OneCycle(adagrad, {.steps = 5}));
  const WarmupLinear first(*optimizer, {.warmup = 2, .steps = 4, .from_zero = true});
  EXPECT_ERROR("the saved schedule is WarmupLinear(warmup 2, steps 4",
               WarmupLinear(*optimizer, {.warmup = 2, .steps = 5}).load_state_dict(first.state_dict()));
  EXPECT_ERROR("step_size must be at least 1", StepDecay(*optimizer, {}));
}

double rate_of(const AnyOptimizer& optimizer) { return optimizer.param_groups()[0].options().get_lr(); }

TEST(Schedules, ShareOneBaseRateThatOutlivesThemAndASave) {
  for (const bool stock : {false, true}) {
    const Scratch scratch;
    const auto optimizer = two_groups(stock);
    {
      WarmupConstant first(*optimizer, {.warmup = 100});
      const WarmupCosine second(*optimizer, {.warmup = 2, .steps = 1000});
      EXPECT_EQ(rate_of(*optimizer), 0.25);
      EXPECT_ERROR("has been replaced by a newer one", first.step());
    }
    const auto loaded = two_groups(stock);
    Checkpoint().add("optimizer", *optimizer).save(scratch / "run");
    Checkpoint().add("optimizer", *loaded).load(scratch / "run");
    for (AnyOptimizer* each : {optimizer.get(), loaded.get()}) {
      const WarmupConstant third(*each, {.warmup = 4});
      EXPECT_EQ(rate_of(*each), 0.125);
    }
    // A rate that the program sets is the next schedule's base.
    optimizer->param_groups()[0].options().set_lr(0.0625);
    const ExponentialDecay fourth(*optimizer, 0.5);
    EXPECT_EQ(rate_of(*optimizer), 0.0625);
  }
}

TEST(Schedules, MultiplyWithEachOtherAndKeepEveryCut) {
  const Json expected = load_reference("schedules.json", kFromPython);
  for (const bool stock : {false, true}) {
    for (const bool chains : {false, true}) {
      const auto optimizer = two_groups(stock);
      std::optional<ExponentialDecay> decay;
      if (chains) decay.emplace(*optimizer, 0.9);
      WarmupConstant warm_up(*optimizer, {.warmup = 4});
      chains ? warm_up.chain(*decay) : (void)decay.emplace(*optimizer, 0.9);
      for (const Json& row : expected["chained"]) {
        expect_row(*optimizer, row);
        warm_up.step();
        if (!chains) decay->step();
      }
    }
    const auto optimizer = two_groups(stock);
    WarmupConstant warm_up(*optimizer, {.warmup = 4});
    ReduceOnPlateau plateau(*optimizer, {.factor = 0.5, .patience = 0});
    torch::optim::StepLR libtorchs(*optimizer, 1, 0.5);
    // A metric that stays at -1 has not improved.
    for (int step = 0; step < 2; ++step) warm_up.step(), plateau.step(-1), libtorchs.step();
    warm_up.step();
    EXPECT_EQ(rate_of(*optimizer), 0.5 * 0.5 * 0.5);

    const Scratch scratch;
    Checkpoint().add("optimizer", *optimizer).save(scratch / "run");
    const auto loaded = two_groups(stock);
    WarmupConstant again(*loaded, {.warmup = 4});
    Checkpoint().add("optimizer", *loaded).load(scratch / "run");
    again.go_to(9);
    EXPECT_EQ(rate_of(*loaded), 0.5 * 0.5 * 0.5);

    libtorchs.step();
    EXPECT_ERROR("before two steps of this schedule in a row", warm_up.step());
  }
}

class SchedulesInALoop : public LibraryTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(SchedulesInALoop);

TEST_P(SchedulesInALoop, CountAppliedStepsAndTakeInANewGroup) {
  for (const bool stock : {false, true}) {
    Slope model(device());
    torch::optim::SGD theirs(model.parameters(), 1);
    AnyOptimizer& optimizer = stock ? static_cast<AnyOptimizer&>(theirs) : model.optimizer;
    const at::Tensor late = torch::zeros({1}, device()).requires_grad_();
    ExponentialDecay decay(optimizer, 0.5);
    torch::optim::LRScheduler& schedule = decay;
    GradScaler scaler(device());
    const auto epoch = [&](const std::vector<double>& gradients) {
      for (const double gradient : gradients) {
        scaler.scale((model.weight + late).sum() * gradient).backward();
        scaler.step(optimizer);
        scaler.update();
      }
      schedule.step();
    };
    epoch({INFINITY});
    epoch({1, INFINITY});
    epoch({NAN});
    late.mutable_grad().reset();
    optimizer.add_param_group(torch::optim::OptimizerParamGroup({late}));
    epoch({1});
    EXPECT_TENSORS(torch::cat({model.weight, late}), torch::tensor({-1.5, -0.5}));
    EXPECT_EQ(decay.steps_taken(), 2);
  }
}

class SchedulesInATrainer : public LibraryTest {
 protected:
  Scratch scratch;
};
AMPGUARD_RUN_ON_EACH_BACKEND(SchedulesInATrainer);

TEST_P(SchedulesInATrainer, WarmUpTheFirstStepAndAGroupThatJoinsLater) {
  Slope model(device());
  const at::Tensor late = torch::zeros({1}, device()).requires_grad_();
  WarmupConstant schedule(model.optimizer, {.warmup = 8});
  Trainer trainer(model, model.optimizer, [&](const Batch& batch) { return model.loss(batch) + late.sum(); },
                  {.scheduler = &schedule});
  trainer.train_batch(Slope::batches(1)[0]);
  EXPECT_EQ(model.value(), -1.0 / 8);
  model.optimizer.add_group(Tensors{late}, {.lr = 4});
  trainer.save(scratch / "run");
  trainer.load(scratch / "run");
  trainer.fit(Slope::batches(2));
  EXPECT_EQ(model.value(), -(1 + 2 + 3) / 8.0);
  EXPECT_EQ(late.item<double>(), -4 * (2 + 3) / 8.0);
}

// The plateau halves the base after the second epoch and after the third.
TEST_P(SchedulesInATrainer, AWarmUpAndAPlateauWorkTogetherAcrossAResume) {
  for (const int64_t epochs : {2, 4}) {
    Slope model(device());
    WarmupConstant warm_up(model.optimizer, {.warmup = 4});
    ReduceOnPlateau plateau(model.optimizer, {.factor = 0.5, .patience = 0});
    Trainer trainer(model, model.optimizer, model.loss_function(), {.scheduler = &warm_up, .plateau = &plateau});
    if (epochs == 4) trainer.load(scratch / "run");
    trainer.fit(Slope::batches(1), {.epochs = epochs, .validation = std::vector<Batch>{{torch::zeros({1})}}});
    trainer.save(scratch / "run");
    EXPECT_EQ(model.value(), epochs == 2 ? -0.75 : -(0.75 + (0.75 / 2) + 0.25));
    EXPECT_ERROR("saved with a plateau",
                 Trainer(model, model.optimizer, model.loss_function(), {.scheduler = &warm_up}).load(scratch / "run"));
  }
}

// With a constant loss the first result is the best, and the fourth is the third without an improvement.
TEST_P(SchedulesInATrainer, APlateauKeepsItsPatienceAcrossAResume) {
  for (const bool by_hand : {false, true}) {
    for (const int64_t epochs : {3, 5}) {
      Slope model(device());
      ReduceOnPlateau plateau(model.optimizer, {.factor = 0.5, .patience = 2});
      TrainerOptions options{.scheduler = &plateau};
      FitOptions plan{.epochs = epochs};
      if (by_hand) {
        options.callbacks.on_epoch = [&](const EpochResult& /*epoch*/) { plateau.step(1); };
      } else {
        plan.validation = std::vector<Batch>{{torch::zeros({1})}};
      }
      Trainer trainer(model, model.optimizer, model.loss_function(), options);
      if (epochs == 5) trainer.load(scratch / "run");
      trainer.fit(Slope::batches(1), plan);
      trainer.save(scratch / "run");
      EXPECT_EQ(model.value(), epochs == 3 ? -3 : -4.5);
    }
  }
}

}  // namespace
}  // namespace ampguard::testing
