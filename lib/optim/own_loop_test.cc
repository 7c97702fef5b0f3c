// These tests cover the slips in a hand-written loop: spent gradients, bad losses, stalls and a missing scale.
#include <torch/torch.h>

#include "ampguard/ampguard.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/slope.h"
#include "ampguard/testing/warnings.h"

namespace ampguard::testing {
namespace {

class OwnLoop : public LibraryTest {
 protected:
  static at::Tensor zero(at::ScalarType type = at::kFloat) {
    return torch::zeros({1, 1}, at::device(device()).dtype(type).requires_grad(true));
  }
  static std::unique_ptr<torch::optim::Optimizer> sgd(bool stock, const at::Tensor& weight, double rate = 1) {
    if (stock) return std::make_unique<torch::optim::SGD>(Tensors{weight}, rate);
    return std::make_unique<SGD>(NamedTensors{{"weight", weight}}, SGDOptions{.lr = rate});
  }
  static at::Tensor through_fp16(const at::Tensor& weight, double gradient) {
    const Autocast fp16(device(), at::kHalf);
    return weight.mm(torch::ones({1, 1}, device())).to(at::kFloat).sum() * gradient;
  }
  static StepResult end_iteration(GradScaler& scaler, torch::optim::Optimizer& optimizer) {
    StepResult step = scaler.step(optimizer);
    scaler.update();
    return step;
  }
};
AMPGUARD_RUN_ON_EACH_BACKEND(OwnLoop);

TEST_P(OwnLoop, ASpentGradientIsAbsentFromTheNextStepAndTheNextPass) {
  for (const bool stock : {false, true}) {
    const at::Tensor weight = zero();
    const auto optimizer = sgd(stock, weight);
    GradScaler scaler(device());
    scaler.scale(weight.sum()).backward();
    end_iteration(scaler, *optimizer);
    EXPECT_EQ(end_iteration(scaler, *optimizer).outcome(), StepOutcome::kNoGradient);
    EXPECT_EQ(weight.grad().item<double>(), 1);
    scaler.scale(weight.sum() * INFINITY).backward();
    end_iteration(scaler, *optimizer);
    scaler.scale(weight.sum() * 2).backward();
    end_iteration(scaler, *optimizer);
    (weight.sum() * 4).backward();
    end_iteration(scaler, *optimizer);
    EXPECT_EQ(weight.item<double>(), -7);
  }
}

TEST_P(OwnLoop, AGradientThatIsSetByHandIsSteppedOnOnceForEachWriteThatShows) {
  Slope model(device());
  model.weight.mutable_grad() = torch::ones({1}, device());
  model.optimizer.step();
  model.weight.grad().fill_(2);
  model.optimizer.step();
  model.weight.grad().data().fill_(4);
  EXPECT_ERROR("has already been stepped on", model.optimizer.step());
  model.weight.mutable_grad() = model.weight.grad().detach();
  model.optimizer.step();
  EXPECT_EQ(model.value(), -7);
}

TEST_P(OwnLoop, DirtyBatchesLeaveTheScaleAlone) {
  for (const bool stock : {false, true}) {
    const at::Tensor weight = zero();
    const auto optimizer = sgd(stock, weight, 0x1p26);
    GradScaler scaler(device());
    for (int batch = 0; batch < 40; ++batch) {
      optimizer->zero_grad(/*set_to_none=*/batch % 3 == 0);
      scaler.scale(through_fp16(weight, batch % 2 == 0 ? NAN : 0x1p-26)).backward();
      EXPECT_EQ(end_iteration(scaler, *optimizer).applied(), batch % 2 != 0);
    }
    EXPECT_EQ(weight.item<double>(), -20);
    EXPECT_EQ(scaler.state(), (GradScalerState{.scale = 65536, .clean_streak = 20}));
  }
}

TEST_P(OwnLoop, ANonFiniteLossThatUsedTheScaleLowersIt) {
  const at::Tensor weight = zero();
  SGD optimizer({{"weight", weight}});
  GradScaler scaler(device());
  const at::Tensor loss = through_fp16(weight + 1, 1).square();
  const Tensors inner = torch::autograd::grad({scaler.scale(loss)}, {weight}, {}, true, /*create_graph=*/true);
  scaler.scale(loss + scaler.unscaled(inner)[0].square().sum()).backward();
  EXPECT_FALSE(end_iteration(scaler, optimizer).applied());
  EXPECT_EQ(scaler.get_scale(), 32768);
}

TEST_P(OwnLoop, AStallThatNobodyAsksAboutThrows) {
  for (const int way : {0, 1, 2}) {
    const at::Tensor weight = zero();
    const auto optimizer = sgd(way == 1, weight);
    GradScaler scaler(device(), {.max_overflows_at_floor = 3});
    const auto iterate = [&](double gradient) {
      scaler.scale(weight.sum() * gradient).backward();
      way == 2 ? (void)optimizer->step() : (void)end_iteration(scaler, *optimizer);
      // A real GPU may be any number of iterations behind.
      if (GetParam() == BackendName::kCuda) torch::cuda::synchronize();
    };
    EXPECT_ERROR("Its loss was not finite either", for (int step = 0; step < 12; ++step) iterate(NAN));
    iterate(3);
    EXPECT_EQ(weight.item<double>(), -3);
  }
}

TEST_P(OwnLoop, TheStallsAdviceMakesARunTrainThatNeedsAScaleBelowOne) {
  const auto train = [&](double min_scale) {
    const at::Tensor weight = zero();
    SGD optimizer({{"weight", weight}}, {.lr = 0x1p-17});
    GradScaler scaler(device(), {.init_scale = 1, .min_scale = min_scale, .max_overflows_at_floor = 3});
    for (int step = 0; step < 3; ++step) {
      scaler.scale(through_fp16(weight, 0x1p17)).backward();
      end_iteration(scaler, optimizer).throw_if_stalled();
    }
    return weight.item<double>();
  };
  EXPECT_ERROR("with a lower min_scale", train(1));
  EXPECT_EQ(train(0x1p-8), -1);
}

TEST_P(OwnLoop, OptimizersThatStepByThemselvesMoveTheScaleOnceBetweenThem) {
  for (const bool updates : {false, true}) {
    const at::Tensor a = zero();
    const at::Tensor b = zero();
    SGD first({{"a", a}}, {.lr = 1});
    SGD second({{"b", b}}, {.lr = 1});
    GradScaler scaler(device());
    // 65536 and 32768 times 2 overflow fp16.
    for (int step = 0; step < 3; ++step) {
      scaler.scale(through_fp16(a, 2) + through_fp16(b, 0.25)).backward();
      first.step();
      second.step();
      if (updates) scaler.update();
    }
    EXPECT_TENSORS(torch::cat({a, b}).flatten(), torch::tensor({-2.0, -0.75}));
    EXPECT_EQ(scaler.state(), (GradScalerState{.scale = 16384, .clean_streak = 1}));
  }
}

TEST_P(OwnLoop, Fp16WithNoScaleIsRefusedUnlessTheScalerIsSwitchedOff) {
  for (const at::ScalarType type : {at::kFloat, at::kHalf}) {
    const at::Tensor weight = zero(type);
    SGD ours({{"weight", weight}}, {.lr = 1});
    (type == at::kHalf ? weight.sum() : through_fp16(weight, 1)).backward();
    EXPECT_ERROR("use a GradScaler with enabled = false", ours.step());
    EXPECT_ERROR("with no loss scale", GradScaler(device()).step(ours));
    GradScaler(device(), {.enabled = false}).step(ours);
    EXPECT_EQ(weight.item<double>(), -1);
  }
  // A pass under fp16 that makes no gradient is no reason.
  Slope model(device());
  through_fp16(model.weight.view({1, 1}), 1);
  model.weight.sum().backward();
  model.optimizer.step();
  EXPECT_EQ(model.value(), -1);
}

TEST_P(OwnLoop, ATrainerThatDoesNotScaleRefusesAnInnerFp16Autocast) {
  for (const bool stock : {false, true}) {
    Slope model(device());
    const auto optimizer = sgd(stock, model.weight, 0x1p26);
    const auto loss = [&](const Batch& /*batch*/) { return through_fp16(model.weight.view({1, 1}), 0x1p-26); };
    EXPECT_ERROR("with no loss scale", Trainer(model, *optimizer, loss).train_batch({}));
    EXPECT_TRUE(Trainer(model, *optimizer, loss, {.scaler = {{.enabled = false}}}).train_batch({}).step->applied());
    Trainer(model, *optimizer, loss, {.scaler = GradScalerOptions{}}).train_batch({});
    EXPECT_EQ(model.value(), -1);
  }
}

TEST_P(OwnLoop, AnomalyModePassesAnOverflowButNotTheModelsOwnNan) {
  const Warnings of_the_mode;
  const at::Tensor weight = torch::ones({1}, at::device(device()).dtype(at::kHalf).requires_grad(true));
  SGD optimizer({{"weight", weight}});
  GradScaler scaler(device());
  const torch::autograd::DetectAnomalyGuard anomaly_mode;
  // 65536 is inf in fp16, and inf times 0 is NaN.
  scaler.scale((weight * 0).sum()).backward();
  EXPECT_EQ(scaler.step(optimizer).outcome(), StepOutcome::kOverflow);
  scaler.update();
  EXPECT_TRUE(torch::autograd::AnomalyMode::should_check_nan());
  EXPECT_ERROR("returned nan values", scaler.scale((weight * 0).sqrt().sum()).backward());
}

}  // namespace
}  // namespace ampguard::testing
