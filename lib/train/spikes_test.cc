#include <torch/torch.h>

#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::testing {
namespace {

using enum StepOutcome;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// A batch gives this model's loss and its gradient, whatever its weight is.
struct Dictated : torch::nn::Module {
  Dictated(at::Device device, bool stock, TrainerOptions options)
      : weight(register_parameter("weight", torch::zeros({2}, device))),
        optimizer(stock ? std::unique_ptr<torch::optim::Optimizer>(new torch::optim::Adam(parameters()))
                        : std::make_unique<Adam>(named_parameters())),
        trainer(*this, *optimizer, [this](const Batch& batch) { return loss(batch); }, quietly(std::move(options))) {}

  static TrainerOptions quietly(TrainerOptions options) {
    options.on_bad_batch = BadBatchPolicy::kSilent;
    return options;
  }
  at::Tensor loss(const Batch& batch) const {
    const at::Tensor numbers = batch[0].to(weight.device());
    const at::Tensor slope = weight[0] - weight[0].detach();
    slope.register_hook([gradient = numbers[1]](const at::Tensor& given) { return given * gradient; });
    return slope + numbers[0];
  }
  StepResult step(double loss, double gradient) {
    return trainer.train_batch({torch::tensor({loss, gradient})}).step.value();
  }
  // The losses are 9 and 11 in turn, and the norms 1 and 3.
  void warm_up(int steps) {
    for (int index = 0; index < steps; ++index)
      EXPECT_TRUE(step(9 + (2 * (index % 2)), 1 + (2 * (index % 2))).applied());
  }

  at::Tensor weight;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  Trainer trainer;
};

class Spikes : public LibraryTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(Spikes);

// Eight values that are 1 off their mean have a deviation of sqrt(8 / 7), so six deviations are 6.414.
TEST_P(Spikes, AreAboveTheMeanBySixDeviationsInLossOrNorm) {
  for (const bool stock : {false, true}) {
    for (const auto& [loss, norm, outcome] : {std::tuple(16.41, 8.41, kApplied), std::tuple(16.42, 2.0, kSpike),
                                              std::tuple(10.0, 8.42, kSpike), std::tuple(-100.0, 0.0, kApplied)}) {
      Dictated model(device(), stock, {.skip_spikes = {{.history = 8}}});
      model.step(500, 500);
      model.warm_up(8);
      EXPECT_EQ(model.step(loss, norm).outcome(), outcome) << loss << ", " << norm << (stock ? ", stock" : "");
    }
  }
}

TEST_P(Spikes, ChangeNeitherTheWeightsNorTheScaleAndAnOverflowIsNone) {
  for (const bool stock : {false, true}) {
    Dictated model(device(), stock,
                   {.scaler = {{.init_scale = 4, .growth_interval = 9}}, .skip_spikes = {{.history = 8}}});
    model.warm_up(8);
    const NamedTensors weights = state_of(model);
    const GradScalerState scale = model.trainer.scaler().state();
    EXPECT_THAT(c10::str(model.step(10, 100)), HasSubstr("a spike, with a gradient norm of 100 above 8.41"));
    EXPECT_EQ(model.trainer.diagnoser().explain().cause, Cause::kSpike);
    EXPECT_TENSORS(state_of(model), weights);
    EXPECT_EQ(model.trainer.scaler().state(), scale);
    EXPECT_EQ(model.trainer.applied_steps(), 8);
    EXPECT_EQ(model.step(10, INFINITY).outcome(), kOverflow);
    EXPECT_EQ(model.step(10, 2).outcome(), kApplied);
  }
}

TEST_P(Spikes, NeedHalfAHistoryAndHideNoLaterOneButANewLevelIsAccepted) {
  Dictated early(device(), false, {.skip_spikes = SpikeOptions{}});
  early.warm_up(63);
  EXPECT_EQ(early.step(10, 20).outcome(), kApplied);

  Dictated model(device(), false, {.skip_spikes = SpikeOptions{}});
  model.warm_up(64);
  EXPECT_EQ(model.step(10, 1e6).outcome(), kSpike);
  model.warm_up(1);
  EXPECT_EQ(model.step(10, 20).outcome(), kSpike);
  model.warm_up(1);
  std::vector<StepOutcome> outcomes;
  while (outcomes.size() < 5) outcomes.push_back(model.step(1000, 1000).outcome());
  // With k values at the new level among n, that level is sqrt((n - k) / k) deviations above the mean.
  EXPECT_THAT(outcomes, ElementsAre(kSpike, kSpike, kSpike, kApplied, kApplied));

  Dictated flat(device(), false, {.skip_spikes = {{.history = 4}}});
  for (int index = 0; index < 4; ++index) flat.step(1, 1);
  EXPECT_EQ(flat.step(1.001, 1.001).outcome(), kApplied);
  EXPECT_ERROR("skip_spikes.history must be from 2", Dictated(device(), false, {.skip_spikes = {{.history = 1}}}));
  EXPECT_ERROR("skip_spikes.deviations", Dictated(device(), false, {.skip_spikes = {{.deviations = NAN}}}));
}

TEST_P(Spikes, AreJudgedAlikeAfterAResume) {
  const Scratch scratch;
  Dictated first(device(), false, {.skip_spikes = {{.history = 8}}});
  first.warm_up(10);
  first.trainer.save(scratch / "with");
  for (const int64_t history : {8, 16}) {
    Dictated resumed(device(), false, {.skip_spikes = {{.history = history}}});
    resumed.trainer.load(scratch / "with");
    EXPECT_THAT(c10::str(resumed.step(10, 8.42)), HasSubstr("above 8.414"));
  }
  Dictated without(device(), false, {});
  EXPECT_THAT(without.trainer.load(scratch / "with").changed, ElementsAre(HasSubstr("skip_spikes, which is now off")));
  without.trainer.save(scratch / "without");
  EXPECT_THAT(first.trainer.load(scratch / "without").changed, ElementsAre(HasSubstr("history starts empty")));
  EXPECT_EQ(first.step(10, 100).outcome(), kApplied);
}

TEST_P(Spikes, OfOneRankAreSkippedByAll) {
  on_ranks(2, device(), [](const SharedRanks& ranks) {
    for (const auto& [stock, sharded] : {std::pair(false, false), std::pair(false, true), std::pair(true, false)}) {
      Dictated model(ranks->device(), stock, {.ranks = ranks, .sharded = sharded, .skip_spikes = {{.history = 8}}});
      model.warm_up(8);
      EXPECT_THAT(c10::str(model.step(10, ranks->rank() == 1 ? 38 : 2)), HasSubstr("norm of 20 above 8.414"));
      model.warm_up(2);
      EXPECT_THAT(c10::str(model.step(ranks->rank() == 1 ? 30 : 10, 2)), HasSubstr("a loss above 16.41"));
    }
    const auto on_one = ranks->rank() == 0 ? std::optional(SpikeOptions{}) : std::nullopt;
    EXPECT_ERROR("skip_spikes", Dictated(ranks->device(), false, {.ranks = ranks, .skip_spikes = on_one}));
  });
}

}  // namespace
}  // namespace ampguard::testing
