// Each likely mistake in a loop of one's own gets one warning, the right loop beside it gets none, and neither waits.
#include <torch/torch.h>

#include "ampguard/ampguard.h"
#include "ampguard/testing/expect.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/warnings.h"

namespace ampguard::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class OwnLoop : public LibraryTest {
 protected:
  using Body = std::function<void(GradScaler&, Optimizer&, const at::Tensor& weight)>;

  // `body` is all of an iteration but step() and update().
  std::vector<std::string> warnings_of(const Body& body, int iterations = 4, at::ScalarType type = at::kFloat) const {
    const at::Tensor weight = torch::ones({2}, at::device(device()).dtype(type).requires_grad(true));
    SGD optimizer({{"weight", weight}}, {.lr = 0x1p-10});
    GradScaler scaler(device(), {.init_scale = 4, .max_overflows_at_floor = 3});
    const Warnings warnings;
    for (int iteration = 0; iteration < iterations; ++iteration) {
      body(scaler, optimizer, weight);
      forbid_cuda_waits(device().is_cuda());
      scaler.step(optimizer);
      scaler.update();
      forbid_cuda_waits(false);
      // A real GPU may be any number of iterations behind.
      if (GetParam() == BackendName::kCuda) torch::cuda::synchronize();
    }
    return warnings.messages;
  }
};
AMPGUARD_RUN_ON_EACH_BACKEND(OwnLoop);

TEST_P(OwnLoop, ClippingBeforeUnscaling) {
  for (const at::ScalarType type : {at::kFloat, at::kHalf}) {
    for (const bool by_norm : {true, false}) {
      const auto clipping = [=](bool unscales) {
        return [=](GradScaler& scaler, Optimizer& optimizer, const at::Tensor& weight) {
          optimizer.zero_grad();
          scaler.scale(weight.sum() * 2).backward();
          if (unscales) scaler.unscale(optimizer);
          if (by_norm) torch::nn::utils::clip_grad_norm_(weight, 1);
          if (!by_norm) torch::nn::utils::clip_grad_value_(weight, 1);
        };
      };
      EXPECT_THAT(warnings_of(clipping(false), 4, type), ElementsAre(HasSubstr("call unscale() before it")));
      EXPECT_THAT(warnings_of(clipping(true), 4, type), IsEmpty());
    }
  }
}

TEST_P(OwnLoop, SteppingAgainOnTheSameGradients) {
  const auto with_one_loss = [](bool clears) {
    return [=, first = true](GradScaler& scaler, Optimizer& optimizer, const at::Tensor& weight) mutable {
      if (clears) optimizer.zero_grad();
      if (std::exchange(first, false)) scaler.scale(weight.sum()).backward();
    };
  };
  EXPECT_THAT(warnings_of(with_one_loss(false)), ElementsAre(HasSubstr("already stepped on these gradients")));
  EXPECT_THAT(warnings_of(with_one_loss(true)), IsEmpty());
}

TEST_P(OwnLoop, ANonFiniteLossThroughBatchNorm) {
  const auto on_rows = [](double factor, bool normalizes) {
    return [=, first = true](GradScaler& scaler, Optimizer& optimizer, const at::Tensor& weight) mutable {
      optimizer.zero_grad();
      torch::nn::BatchNorm1d norm(1);
      norm->to(weight.device());
      const at::Tensor rows = weight.unsqueeze(1) * (std::exchange(first, false) ? factor : 1);
      scaler.scale((normalizes ? norm(rows) : rows).sum()).backward();
    };
  };
  EXPECT_THAT(warnings_of(on_rows(INFINITY, true)), ElementsAre(HasSubstr("the running statistics")));
  EXPECT_THAT(warnings_of(on_rows(1, true)), IsEmpty());
  EXPECT_THAT(warnings_of(on_rows(INFINITY, false)), IsEmpty());
}

TEST_P(OwnLoop, AStallThatNobodyAsksAbout) {
  const auto overflowing = [](GradScaler& scaler, Optimizer& optimizer, const at::Tensor& weight) {
    optimizer.zero_grad();
    scaler.scale(weight.sum() * NAN).backward();
  };
  // The first two overflows only bring the scale down to its floor.
  EXPECT_THAT(warnings_of(overflowing, 4), IsEmpty());
  EXPECT_THAT(warnings_of(overflowing, 20), ElementsAre(HasSubstr("the loss scale at its floor")));
}

TEST_P(OwnLoop, Fp16AutocastWithNoScaler) {
  const auto warnings_under = [&](at::ScalarType type, bool scales) {
    const at::Tensor weight = torch::ones({2, 2}, device()).requires_grad_();
    SGD optimizer({{"weight", weight}});
    GradScaler scaler(device(), {.enabled = false});
    const Warnings warnings;
    for (int iteration = 0; iteration < 2; ++iteration) {
      std::optional<Autocast> autocast(std::in_place, device(), type);
      const at::Tensor loss = weight.mm(weight).sum();
      autocast.reset();
      (scales ? scaler.scale(loss) : loss).backward();
      optimizer.step();
    }
    return warnings.messages;
  };
  EXPECT_THAT(warnings_under(at::kHalf, false), ElementsAre(HasSubstr("no GradScaler")));
  EXPECT_THAT(warnings_under(at::kHalf, true), IsEmpty());
  EXPECT_THAT(warnings_under(at::kBFloat16, false), IsEmpty());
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
