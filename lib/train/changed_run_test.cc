// Tests runs that go on from a checkpoint with other settings.
#include <torch/torch.h>

#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/slope.h"

namespace ampguard::testing {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;

// Two weights start at 0 under ampguard's or LibTorch's SGD, and only the first is in a group at the start.
struct Course : torch::nn::Module {
  Course(at::Device device, bool stock, double rate = 1, at::ScalarType type = at::kFloat)
      : weight(register_parameter("weight", torch::zeros({1}, torch::dtype(type).device(device)))),
        head(register_parameter("head", torch::zeros({1}, device))) {
    optimizer = std::make_unique<SGD>(NamedTensors{{"weight", weight}}, SGDOptions{.lr = rate});
    if (stock) optimizer = std::make_unique<torch::optim::SGD>(Tensors{weight}, rate);
  }
  Trainer trainer(const TrainerOptions& options = {}) {
    return {*this, *optimizer, [this](const Batch& batch) { return (weight + head).sum() * batch[0].item<double>(); },
            options};
  }
  void add_head() {
    if (auto* ours = dynamic_cast<SGD*>(optimizer.get()))
      return ours->add_group({{"head", head}}, {.lr = 0.5, .weight_decay = 1});
    optimizer->add_param_group(
        {{head}, std::make_unique<torch::optim::SGDOptions>(torch::optim::SGDOptions(0.5).weight_decay(1))});
  }

  at::Tensor weight;
  at::Tensor head;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
};

Batch gradient_of(double value) { return {torch::tensor(value)}; }

class ChangedRun : public LibraryTest {
 protected:
  Scratch scratch;
  std::filesystem::path file = scratch / "run";
};
AMPGUARD_RUN_ON_EACH_BACKEND(ChangedRun);

TEST_P(ChangedRun, AnOpenWindowGoesOnAtAnotherPrecisionAndAccumulation) {
  for (const bool stock : {false, true}) {
    for (const auto& [from, to] : {std::pair(at::kFloat, at::kHalf), std::pair(at::kHalf, at::kBFloat16)}) {
      Course before(device(), stock);
      Trainer saving = before.trainer({.precision = from, .accumulate = 3});
      saving.train_batch(gradient_of(0.25));
      saving.save(file);

      Course after(device(), stock);
      Trainer trainer = after.trainer({.precision = to});
      EXPECT_ERROR("load it with other_precision", trainer.load(file));
      EXPECT_ERROR("load it with other_accumulation", trainer.load(file, {.other_precision = true}));
      const LoadReport report = trainer.load(file, {.other_precision = true, .other_accumulation = true});
      EXPECT_THAT(report.kept, ::testing::IsSupersetOf({"model", "optimizer", "window"}));
      EXPECT_THAT(report.changed, Contains(HasSubstr("scaler: its loss scale of")));
      EXPECT_EQ(trainer.scaler().get_scale(), to == at::kHalf ? 65536 : 1);
      trainer.train_batch(gradient_of(0.75));
      EXPECT_EQ(after.weight.item<double>(), -0.5);
    }
  }
}

// -(1 + 2^-12) fits neither fp16 nor bf16, so the last bit can only come through the masters.
TEST_P(ChangedRun, WeightsOfAnotherTypeKeepTheirLowBits) {
  const TrainerOptions unscaled{.scaler = GradScalerOptions{.enabled = false}};
  for (const bool stock : {false, true}) {
    for (const auto& [from, to] : {std::pair(at::kFloat, at::kHalf), std::pair(at::kBFloat16, at::kFloat),
                                   std::pair(at::kHalf, at::kBFloat16)}) {
      Course before(device(), stock, 1, from);
      Trainer saving = before.trainer(unscaled);
      for (const double gradient : {1.0, 0x1p-12}) saving.train_batch(gradient_of(gradient));
      saving.save(file);

      Course after(device(), stock, 1, to);
      Trainer trainer = after.trainer(unscaled);
      EXPECT_THAT(trainer.load(file, {.other_precision = true}).changed,
                  Contains(HasSubstr("1 tensors are converted")));
      trainer.train_batch(gradient_of(-1));
      EXPECT_EQ(after.weight.item<double>(), -0x1p-12) << stock << from << to;
    }
  }
}

TEST_P(ChangedRun, TheProgramsRateAndScheduleHoldOnlyWhenAsked) {
  for (const bool stock : {false, true}) {
    Course before(device(), stock);
    WarmupConstant first(*before.optimizer, {.warmup = 4});
    Trainer saving = before.trainer({.scheduler = &first});
    saving.train_batch(gradient_of(1));
    saving.save(file);

    Course after(device(), stock, /*rate=*/16);
    WarmupConstant longer(*after.optimizer, {.warmup = 8});
    Trainer trainer = after.trainer({.scheduler = &longer});
    EXPECT_ERROR("load it with other_rates", trainer.load(file));
    EXPECT_EQ(after.optimizer->param_groups()[0].options().get_lr(), 2);
    EXPECT_THAT(trainer.load(file, {.other_rates = true}).changed, Contains(HasSubstr("goes on from step 1")));
    for (int step = 0; step < 2; ++step) trainer.train_batch(gradient_of(1));
    EXPECT_EQ(after.weight.item<double>(), -0.25 - (16 * (2 + 3) / 8.0));

    Course constant(device(), stock, /*rate=*/3);
    Trainer unscheduled = constant.trainer();
    unscheduled.load(file, {.other_rates = true});
    unscheduled.train_batch(gradient_of(1));
    EXPECT_EQ(constant.weight.item<double>(), -3.25);
  }
}

TEST_P(ChangedRun, GoesOnAfterEitherSideHasAddedAGroup) {
  for (const bool stock : {false, true}) {
    for (const bool saved_with_it : {false, true}) {
      Course before(device(), stock);
      if (saved_with_it) before.add_head();
      Trainer saving = before.trainer();
      saving.train_batch(gradient_of(1));
      saving.save(file);

      Course after(device(), stock);
      if (!saved_with_it) after.add_head();
      const size_t groups = after.optimizer->param_groups().size();
      EXPECT_ERROR("load it with other_groups", after.trainer().load(file));
      int64_t unsaved = 0;
      EXPECT_ERROR(
          "no part 'unsaved'",
          after.trainer({.also_saved = Checkpoint().add("unsaved", unsaved)}).load(file, {.other_groups = true}));
      EXPECT_EQ(after.optimizer->param_groups().size(), groups);
      Trainer trainer = after.trainer();
      EXPECT_THAT(trainer.load(file, {.other_groups = true}).changed, Contains(HasSubstr("parameter group")));
      trainer.train_batch(gradient_of(1));
      EXPECT_EQ(after.weight.item<double>(), -2);
      EXPECT_EQ(after.head.item<double>(), saved_with_it ? -0.5 - (0.5 * (1 - 0.5)) : -0.5) << stock;
    }
  }
}

TEST_P(ChangedRun, AFileOfTheFirstReleaseGoesOnInFp32) {
  torch::nn::Linear model(torch::nn::LinearOptions(1, 1).bias(false));
  model->to(device());
  SGD optimizer(model->named_parameters());
  Trainer trainer(model, optimizer, [&](const Batch& batch) { return model(batch[0]).sum(); }, {.accumulate = 2});
  trainer.load("lib/testing/saved/trainer_v1.safetensors", {.other_precision = true});
  trainer.train_batch({torch::full({1, 1}, 2.0, device())});
  // The step uses the saved gradient of 6 and this one of 2, on a momentum of 0.5 times 2.
  EXPECT_EQ(model->weight.item<double>(), -2 - (4 + 1));
}

}  // namespace
}  // namespace ampguard::testing
