// Tests that nothing is lost in silence: a new run overwrites no file, a save drops no state, and a load overrides no
// setting of the program.
#include <torch/torch.h>

#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/slope.h"

namespace ampguard::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

struct Job : Slope {
  explicit Job(at::Device device, const TrainerOptions& options = {})
      : Slope(device), trainer(*this, optimizer, loss_function(), options) {}
  Trainer trainer;
};

class LostWork : public LibraryTest {
 protected:
  static double weight_in(const fs::path& path) { return read_checkpoint(path)["model/weight"].item<double>(); }

  Scratch scratch;
  fs::path file = scratch / "run";
  fs::path best = scratch / "best";
  std::vector<Batch> one = Slope::batches(1);
};
AMPGUARD_RUN_ON_EACH_BACKEND(LostWork);

TEST_P(LostWork, AJobThatIsStartedAgainResumesOrIsRefused) {
  FitOptions plan{.epochs = 5, .validation = one, .save_best_to = best, .save_to = file, .resume = true};
  Job(device()).trainer.fit(one, plan);
  Job fresh(device());
  EXPECT_ERROR("neither loaded nor written", fresh.trainer.fit(one, {.save_to = file}));
  EXPECT_ERROR("neither loaded nor written", fresh.trainer.fit(one, {.validation = one, .save_best_to = best}));
  EXPECT_EQ(std::tuple(fresh.value(), weight_in(file), weight_in(best)), std::tuple(0, -5, -5));
  fresh.trainer.load(best);
  EXPECT_ERROR("neither loaded nor written", fresh.trainer.fit(one, {.epochs = 6, .save_to = file}));

  for (const int64_t epochs : {5, 7}) {
    plan.epochs = epochs;
    Job again(device());
    again.trainer.fit(one, plan);
    EXPECT_EQ(std::tuple(again.value(), weight_in(file), weight_in(best)), std::tuple(-epochs, -epochs, -epochs));
  }
  Job other(device());
  other.trainer.fit(std::vector<Batch>{{torch::ones({1})}}, {.save_to = scratch / "other"});
  other.optimizer.set_group_options(0, {.lr = 0.5});
  EXPECT_ERROR("neither loaded nor written",
               other.trainer.fit(one, {.epochs = 2, .validation = one, .save_best_to = best}));
}

TEST_P(LostWork, ABestFileThatIsAheadOfTheCheckpointStaysUntilItIsBeaten) {
  const auto die = [](const ValidationResult& result) { TORCH_CHECK(result.applied_steps < 4, "killed"); };
  FitOptions plan{
      .validation = one, .max_steps = 9, .save_best_to = best, .save_to = file, .save_every = 100, .resume = true};
  EXPECT_ERROR("killed", Job(device(), {.callbacks = {.on_validation = die}}).trainer.fit(one, plan));
  EXPECT_EQ(std::pair(weight_in(file), weight_in(best)), std::pair(-1.0, -4.0));
  for (const int64_t steps : {2, 5}) {
    plan.max_steps = steps;
    Job(device()).trainer.fit(one, plan);
    EXPECT_EQ(weight_in(best), std::min<double>(-4, -steps));
  }
}

TEST_P(LostWork, ABestThatCouldNotBeWrittenIsMadeUpForAfterALoad) {
  fs::create_directory(scratch / "folder");
  const FitOptions plan{.validation = one, .save_best_to = scratch / "folder/best"};
  Job first(device(), {.callbacks = {.on_step = [&](const StepResult& /*step*/) { fs::remove(scratch / "folder"); }}});
  EXPECT_THROW(first.trainer.fit(one, plan), CheckpointError);
  EXPECT_ERROR("before they are in save_best_to", first.trainer.train_batch(one[0]));
  first.trainer.save(file);
  fs::create_directory(scratch / "folder");
  Job second(device());
  second.trainer.load(file);
  second.trainer.fit(one, plan);
  EXPECT_EQ(weight_in(plan.save_best_to), -1);
}

TEST_P(LostWork, APathThatCannotBeWrittenIsRefusedBeforeAnyWork) {
  Job job(device(), {.log = scratch / "log"});
  fs::create_symlink("run", scratch / "link");
  EXPECT_ERROR("is a folder", job.trainer.fit(one, {.save_to = scratch / ""}));
  EXPECT_ERROR("is also the log", job.trainer.fit(one, {.save_to = scratch / "log"}));
  for (const fs::path& other : {fs::relative(file), scratch / "link"})
    EXPECT_ERROR("the same file", job.trainer.fit(one, {.validation = one, .save_best_to = other, .save_to = file}));
  EXPECT_ERROR("resume needs save_to", job.trainer.fit(one, {.resume = true}));
  EXPECT_EQ(job.value(), 0);
}

struct Rate : torch::optim::OptimizerCloneableOptions<Rate> {
  double get_lr() const override { return lr; }
  void set_lr(double rate) override { lr = rate; }
  double lr = 1;
};

// This optimizer has a momentum of 0.5, and no save().
struct Own : torch::optim::Optimizer {
  explicit Own(const Tensors& parameters) : Optimizer(parameters, std::make_unique<Rate>()) {}
  at::Tensor step(LossClosure /*closure*/) override {
    const at::Tensor& weight = param_groups()[0].params()[0];
    weight.data().sub_(sum = (sum.to(weight.device()) * 0.5) + weight.grad());
    return {};
  }
  at::Tensor sum = torch::zeros({1});
};

TEST_P(LostWork, AnOptimizerOfTheUsersIsSavedWholeOrRefused) {
  struct Saved : Own, Stateful {
    using Own::Own;
    NamedTensors state_dict() const override { return {{"sum", sum}}; }
    void load_state_dict(const NamedTensors& saved) override { sum = saved["sum"]; }
  };
  Slope model(device());
  Own silent(model.parameters());
  EXPECT_ERROR("saves nothing", Trainer(model, silent, model.loss_function()).fit(one, {.save_to = file}));
  EXPECT_THROW(Checkpoint().add("optimizer", silent).save(file), CheckpointError);
  EXPECT_EQ(model.value(), 0);
  for (const int64_t epochs : {2, 3}) {
    Saved optimizer(model.parameters());
    Trainer(model, optimizer, model.loss_function()).fit(one, {.epochs = epochs, .save_to = file, .resume = true});
  }
  EXPECT_EQ(model.value(), -(1 + 1.5 + 1.75));
  Saved optimizer(model.parameters());
  Checkpoint().add("optimizer", optimizer).load(file, {.other_parts = true});
  EXPECT_EQ(optimizer.sum.item<double>(), 1.75);
}

TEST_P(LostWork, GradientsThatWaitAreSavedAndSpentOnesAreNot) {
  for (const bool resumes : {false, true}) {
    Slope model(device());
    GradScaler scaler(device());
    const Checkpoint checkpoint =
        Checkpoint().add("model", model).add("optimizer", model.optimizer).add("scaler", scaler);
    scaler.scale(model.weight.sum() * (resumes ? 100 : 3)).backward();
    resumes ? static_cast<void>(checkpoint.load(file)) : checkpoint.save(file);
    scaler.scale(model.weight.sum()).backward();
    scaler.step(model.optimizer);
    scaler.update();
    EXPECT_EQ(model.value(), -4);
    checkpoint.save(best);
    checkpoint.load(best);
    EXPECT_FALSE(model.weight.grad().defined());
  }
}

TEST_P(LostWork, TensorsThatBeginAsOneGetTheirOwnValuesOrAreRefused) {
  at::Tensor hidden = torch::full({1}, 1.0, device());
  at::Tensor cell = torch::full({1}, 2.0, device());
  const Checkpoint checkpoint = Checkpoint().add("hidden", hidden).add("cell", cell);
  checkpoint.save(file);
  cell = hidden = torch::zeros({1}, device());
  checkpoint.load(file);
  EXPECT_EQ(std::pair(hidden.item<double>(), cell.item<double>()), std::pair(1.0, 2.0));

  Slope untied(device());
  untied.register_parameter("head", torch::ones({1}, device()));
  Checkpoint().add("model", untied).save(file);
  Slope tied(device());
  tied.register_parameter("head", tied.weight);
  EXPECT_ERROR("here they are one tensor", Checkpoint().add("model", tied).load(file));
}

// The first run takes two steps at rate 1, and StepLR or the schedule has halved the rate by the third.
TEST_P(LostWork, AProgramsNewRateWinsAndItsScheduleGoesOn) {
  for (const bool stock : {false, true}) {
    for (const bool own_schedule : {false, true}) {
      const auto third_rate = [&](double rate, std::optional<LoadOptions> load, size_t changes) {
        Slope model(device());
        model.optimizer.set_group_options(0, {.lr = rate});
        torch::optim::SGD theirs(model.parameters(), rate);
        torch::optim::Optimizer& optimizer = stock ? static_cast<torch::optim::Optimizer&>(theirs) : model.optimizer;
        torch::optim::StepLR stock_decay(optimizer, 1, 0.5);
        std::optional<StepDecay> decay;
        if (own_schedule) decay.emplace(optimizer, StepDecayOptions{.step_size = 2, .gamma = 0.5});
        Trainer trainer(model, optimizer, model.loss_function(),
                        {.scheduler = decay ? static_cast<torch::optim::LRScheduler*>(&*decay) : &stock_decay});
        if (load) {
          EXPECT_GE(trainer.load(file, *load).changed.size(), changes);
        } else {
          trainer.fit(Slope::batches(2));
          trainer.save(file);
        }
        return trainer.train_batch(one[0]).step->progress().rate;
      };
      SCOPED_TRACE(c10::str(stock, own_schedule));
      EXPECT_EQ(third_rate(1, std::nullopt, 0), 0.5);
      for (const bool other_rates : {false, true}) {
        EXPECT_EQ(third_rate(1, LoadOptions{.other_rates = other_rates}, 0), 0.5);
        EXPECT_EQ(third_rate(0.25, LoadOptions{.other_rates = other_rates}, 1), 0.125);
      }
    }
  }
}

TEST_P(LostWork, WhatTheRunChangedIsLoadedUnlessTheProgramHasChangedItToo) {
  Job first(device(), {.max_grad_norm = 8});
  // A warm-up by hand sets the rate before the first step.
  for (const double rate : {0.125, 0.5}) {
    first.optimizer.set_group_options(0, {.lr = rate});
    first.trainer.train_batch(one[0]);
  }
  first.trainer.set_max_grad_norm(0.5);
  first.trainer.save(file);
  Job same(device(), {.max_grad_norm = 8});
  EXPECT_THAT(same.trainer.load(file).changed, ElementsAre());
  same.trainer.train_batch(one[0]);
  EXPECT_NEAR(same.value(), -0.625 - (0.5 * 0.5), 1e-6);

  for (int resume = 0; resume < 2; ++resume) {
    Job other(device(), {.max_grad_norm = 0.25});
    other.optimizer.enable_ema(0.5);
    const LoadReport report = other.trainer.load(file);
    EXPECT_THAT(report.changed, ::testing::SizeIs(resume == 0 ? 2 : 0));
    other.trainer.train_batch(one[0]);
    EXPECT_NEAR(other.value(), -0.625 - (0.5 * 0.25 * (resume + 1)), 1e-6);
    EXPECT_NO_THROW(other.optimizer.ema_weights());
    other.trainer.save(file);
  }
}

TEST_P(LostWork, AStockOptimizerThatStepsByItselfGetsItsDecayedRateBack) {
  for (const auto& [rate, wanted] : {std::pair(1.0, 0.25), {1.0, 0.25}, {0.5, 0.125}}) {
    Slope model(device());
    torch::optim::SGD optimizer(model.parameters(), rate);
    if (fs::exists(file)) {
      Checkpoint().add("optimizer", optimizer).load(file);
    } else {
      optimizer.param_groups()[0].options().set_lr(0.25);
      Checkpoint().add("optimizer", optimizer).save(file);
    }
    EXPECT_EQ(optimizer.param_groups()[0].options().get_lr(), wanted);
  }
}

TEST_P(LostWork, AnOptionThatNeedsMoreStateCanBeTurnedOn) {
  for (const bool other_rates : {false, true}) {
    for (const bool amsgrad : {false, true}) {
      Slope model(device());
      torch::optim::Adam optimizer(model.parameters(), torch::optim::AdamOptions(1).amsgrad(amsgrad));
      Trainer trainer(model, optimizer, model.loss_function());
      if (amsgrad) trainer.load(file, {.other_rates = other_rates});
      trainer.train_batch(one[0]);
      trainer.save(file);
      EXPECT_EQ(dynamic_cast<torch::optim::AdamOptions&>(optimizer.param_groups()[0].options()).amsgrad(), amsgrad);
      EXPECT_NEAR(model.value(), amsgrad ? -2 : -1, 1e-5);
    }
  }
}

TEST_P(LostWork, AFrozenBackboneStaysFrozenAndAnUnfrozenOneSurvivesANewHead) {
  Slope earlier(device());
  Checkpoint().add("model", earlier).save(file);
  Slope model(device());
  const Checkpoint checkpoint = Checkpoint().add("model", model);
  model.weight.set_requires_grad(false);
  EXPECT_THAT(checkpoint.load(file).changed, ElementsAre(HasSubstr("whether 'weight' is frozen")));
  EXPECT_FALSE(model.weight.requires_grad());

  Trainer first(model, model.optimizer, model.loss_function());
  first.save(file);
  model.weight.set_requires_grad(true);
  first.save(file);
  model.weight.set_requires_grad(false);
  model.optimizer.add_group({{"head", model.register_parameter("head", torch::zeros({1}, device()))}});
  Trainer(model, model.optimizer, model.loss_function()).load(file, {.other_groups = true});
  EXPECT_TRUE(model.weight.requires_grad());
}

// The Checkpoints are built only when they are needed, so only the optimizer has seen how the run began.
TEST_P(LostWork, ALoopOfOnesOwnGetsBackWhatItUnfrozeAndItsEma) {
  for (const bool stock : {false, true}) {
    for (const bool resumes : {false, true}) {
      Slope model(device());
      const at::Tensor backbone =
          model.register_parameter("backbone", torch::zeros({1}, device()), /*requires_grad=*/false);
      SGD ours(model.named_parameters());
      torch::optim::SGD theirs(model.parameters(), 1);
      torch::optim::Optimizer& optimizer = stock ? static_cast<torch::optim::Optimizer&>(theirs) : ours;
      if (resumes) {
        Checkpoint().add("model", model).add("optimizer", optimizer).load(file);
        EXPECT_TRUE(backbone.requires_grad()) << stock;
        EXPECT_EQ(error_from([&] { ours.ema_weights(); }) == "no error", !stock);
        continue;
      }
      ours.enable_ema(0.5);
      model.weight.sum().backward();
      optimizer.step();
      backbone.set_requires_grad(true);
      Checkpoint().add("model", model).add("optimizer", optimizer).save(file);
    }
  }
}

TEST_P(LostWork, ANewSeedWinsBeforeOrAfterTheLoad) {
  const auto draw_after = [&](uint64_t before, std::optional<uint64_t> after, size_t changes) {
    torch::manual_seed(before);
    Slope model(device());
    double drawn = 0;
    Trainer trainer(model, model.optimizer,
                    [&](const Batch& batch) { return model.loss(batch) + (drawn = torch::rand({}).item<double>()); });
    if (!fs::exists(file)) trainer.fit(one, {.save_to = file});
    EXPECT_EQ(trainer.load(file).changed.size(), changes);
    if (after) torch::manual_seed(*after);
    trainer.fit(one, {.epochs = 2});
    return drawn;
  };
  const auto draws_of = [](uint64_t seed) {
    torch::manual_seed(seed);
    return std::array{torch::rand({}).item<double>(), torch::rand({}).item<double>()};
  };
  const double unbroken = draws_of(1)[1];
  const double anew = draws_of(2)[0];
  EXPECT_EQ(draw_after(1, std::nullopt, 0), unbroken);
  EXPECT_EQ(draw_after(1, 1, 0), unbroken);
  EXPECT_EQ(draw_after(1, 2, 0), anew);
  EXPECT_EQ(draw_after(2, std::nullopt, 1), anew);
}

TEST_P(LostWork, AModelThatIsMovedAfterTheLoadHasItsDevicesGenerator) {
  Slope trained(device());
  Checkpoint().add("model", trained).save(file);
  const at::Tensor next = torch::rand({2}, device());
  Slope on_cpu(at::kCPU);
  Checkpoint().add("model", on_cpu).load(file);
  EXPECT_TENSORS(torch::rand({2}, device()), next);
}

TEST_P(LostWork, FrozenWeightsTakeNoRoomInAnAverageUntilTheyAreTrained) {
  Slope model(device());
  const at::Tensor frozen = model.register_parameter(
      "frozen", torch::full({1}, 8, at::device(device()).dtype(at::kBFloat16)), /*requires_grad=*/false);
  SGD optimizer(model.named_parameters(), {.lr = 1});
  optimizer.enable_ema(0.75);
  Trainer trainer(model, optimizer, [&](const Batch& batch) { return model.loss(batch) + (frozen.sum() * 4); },
                  {.swa = SwaOptions{}});
  trainer.fit(one, {.epochs = 3});
  trainer.save(file);
  std::vector<std::string> keys = read_checkpoint(file).keys();
  std::erase_if(
      keys, [](const std::string& key) { return key.find("/frozen") == std::string::npos || key.starts_with('.'); });
  EXPECT_THAT(keys, ::testing::UnorderedElementsAre("model/frozen", "optimizer/parameter/frozen/counts"));
  trainer.load(file);
  frozen.set_requires_grad(true);
  trainer.fit(one, {.epochs = 4});
  EXPECT_EQ(optimizer.ema_weights()["frozen"].item<double>(), (0.75 * 8) + (0.25 * 4));
  EXPECT_EQ(frozen.item<double>(), (8 + 8 + 8 + 4) / 4);
}

TEST(GlobalLocale, DoesNotGetIntoTheKeys) {
  struct Thousands : std::numpunct<char> {
    std::string do_grouping() const override { return "\3"; }
  };
  const Scratch scratch;
  torch::nn::Module model;
  Tensors weights;
  while (weights.size() < 1001)
    weights.push_back(
        model.register_parameter(std::to_string(weights.size()), torch::zeros({weights.empty() ? 1000 : 1})));
  const auto resumes = [&](const auto& make) {
    const std::locale before = std::locale::global(std::locale(std::locale::classic(), new Thousands));
    auto first = make();
    const LossFunction loss = [&](const Batch& /*batch*/) { return torch::cat(weights).sum(); };
    Trainer saving(model, first, loss, {.accumulate = 2});
    for (int batch = 0; batch < 3; ++batch) saving.train_batch({});
    saving.save(scratch / "run");
    std::locale::global(before);
    EXPECT_THAT(read_checkpoint(scratch / "run").keys(), ::testing::Not(Contains(HasSubstr(","))));
    auto second = make();
    EXPECT_NO_THROW(Trainer(model, second, loss, {.accumulate = 2}).load(scratch / "run"));
  };
  resumes([&] { return SGD(weights); });
  resumes([&] { return torch::optim::Adam(weights); });
}

}  // namespace
}  // namespace ampguard::testing
