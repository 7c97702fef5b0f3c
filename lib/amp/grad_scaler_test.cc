#include "ampguard/amp/grad_scaler.h"

#include <ATen/record_function.h>
#include <torch/torch.h>

#include <atomic>

#include "ampguard/optim/optimizers.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"

namespace ampguard::testing {
namespace {

class Scaling : public LibraryTest {
 protected:
  static at::Tensor zeros(at::ScalarType type = at::kFloat) {
    return torch::zeros({2}, torch::device(device()).dtype(type).requires_grad(true));
  }

  // Returns a finite loss, for which every element of `weight` has this gradient.
  static at::Tensor loss_with(const at::Tensor& weight, double gradient) {
    const at::Tensor wide = weight.to(at::kDouble);
    wide.register_hook([gradient](const at::Tensor& incoming) { return incoming * gradient; });
    return wide.sum();
  }

  // Runs one iteration in which every element of `weight` has this gradient.
  static StepResult iterate(GradScaler& scaler, torch::optim::Optimizer& optimizer, const at::Tensor& weight,
                            double gradient) {
    optimizer.zero_grad();
    scaler.scale(loss_with(weight, gradient)).backward();
    const StepResult step = scaler.step(optimizer);
    scaler.update();
    return step;
  }

  static std::vector<double> scales_after(const GradScalerOptions& options, const std::vector<double>& gradients) {
    const at::Tensor weight = zeros();
    SGD optimizer({{"weight", weight}});
    GradScaler scaler(device(), options);
    std::vector<double> scales;
    for (const double gradient : gradients) {
      EXPECT_EQ(iterate(scaler, optimizer, weight, gradient).applied(), std::isfinite(gradient));
      scales.push_back(scaler.get_scale());
    }
    return scales;
  }
};
AMPGUARD_RUN_ON_EACH_BACKEND(Scaling);

TEST_P(Scaling, KeepsToItsFloorCeilingAndHysteresis) {
  using ::testing::ElementsAre;
  EXPECT_THAT(scales_after({.init_scale = 4, .growth_interval = 1, .max_scale = 6}, {1, 1, NAN, NAN, NAN, NAN}),
              ElementsAre(6, 6, 3, 1.5, 1, 1));
  EXPECT_THAT(scales_after({.init_scale = 8, .hysteresis = 2}, {NAN, 1, NAN, NAN, NAN}), ElementsAre(8, 8, 8, 4, 2));
  EXPECT_THAT(scales_after({.init_scale = 8, .growth_interval = 1, .dynamic = false}, {1, NAN}), ElementsAre(8, 8));
  EXPECT_THAT(scales_after({.growth_interval = 1, .enabled = false}, {1, NAN}), ElementsAre(1, 1));
}

TEST_P(Scaling, EndlessOverflowsRaiseWhenReadAndLeaveTheStateWhole) {
  const at::Tensor weight = zeros();
  SGD optimizer({{"weight", weight}}, {.lr = 1});
  GradScaler scaler(device());
  for (int step = 0; step < 16 + 49; ++step) EXPECT_FALSE(iterate(scaler, optimizer, weight, NAN).applied());
  const StepResult last = iterate(scaler, optimizer, weight, NAN);
  EXPECT_THROW(last.applied(), StalledError);
  EXPECT_ERROR("50 steps in a row had non-finite gradients with the loss scale at its floor of 1, the last in 'weight'",
               last.outcome());
  EXPECT_TRUE(iterate(scaler, optimizer, weight, 3).applied());
  EXPECT_TENSORS(weight, torch::full({2}, -3.0));
}

TEST_P(Scaling, SeveralOptimizersMoveTheScaleOnce) {
  for (const auto& [first, second] : {std::pair(1.0F, 1.0F), {NAN, 1.0F}, {1.0F, NAN}, {NAN, NAN}}) {
    const at::Tensor a = zeros();
    const at::Tensor b = zeros();
    SGD ours({{"a", a}}, {.lr = 1});
    torch::optim::SGD stock({b}, 1);
    GradScaler scaler(device(), {.init_scale = 8, .growth_interval = 1});
    scaler.scale(loss_with(a, first)).backward();
    EXPECT_EQ(scaler.step(ours).applied(), first == 1);
    scaler.scale(loss_with(b, second)).backward();
    EXPECT_EQ(scaler.step(stock).applied(), second == 1);
    scaler.update();
    EXPECT_EQ(scaler.get_scale(), first == second ? 16 : 4);
    EXPECT_EQ(a[0].item<float>(), first == 1 ? -1 : 0);
    EXPECT_EQ(b[0].item<float>(), second == 1 ? -1 : 0);
  }
}

TEST_P(Scaling, TwoOptimizersOnOneBackwardBothGetTheirGradient) {
  const at::Tensor a = zeros();
  const at::Tensor b = zeros();
  SGD first({{"a", a}}, {.lr = 1});
  SGD second({{"b", b}}, {.lr = 1});
  GradScaler scaler(device(), {.growth_interval = 1});
  scaler.scale((a + b).sum()).backward();
  scaler.step(first);
  scaler.step(second);
  scaler.update();
  EXPECT_TENSORS(torch::cat({a, b}), torch::full({4}, -1.0));
  EXPECT_EQ(scaler.get_scale(), 2 * 65536);
}

TEST_P(Scaling, ChecksAfterUnscalingByLessThanOne) {
  const at::Tensor weight = zeros();
  SGD ours({{"weight", weight}});
  torch::optim::SGD stock({weight}, 1);
  for (torch::optim::Optimizer* optimizer : std::array<torch::optim::Optimizer*, 2>{&ours, &stock}) {
    GradScaler scaler(device(), {.init_scale = 0x1p-10, .min_scale = 0x1p-20});
    EXPECT_FALSE(iterate(scaler, *optimizer, weight, 1e40).applied());
    EXPECT_TENSORS(weight, torch::zeros({2}));
  }
}

TEST_P(Scaling, RefusesCallsOutOfOrderAndChangesNothing) {
  const at::Tensor weight = zeros();
  SGD optimizer({{"weight", weight}}, {.lr = 1});
  GradScaler scaler(device());
  EXPECT_ERROR("update() with no step()", scaler.update());
  const at::Tensor late = scaler.scale(weight.sum());
  scaler.scale(weight.sum()).backward();
  scaler.unscale(optimizer);
  EXPECT_ERROR("backward() after unscale()", late.backward());
  EXPECT_ERROR("The order is", scaler.unscale(optimizer));
  scaler.step(optimizer);
  EXPECT_ERROR("step() twice", scaler.step(optimizer));
  EXPECT_ERROR("unscale() after step()", scaler.unscale(optimizer));
  EXPECT_TENSORS(weight, torch::full({2}, -1.0));
}

TEST_P(Scaling, AStepWithNoGradientIsAReportedSkip) {
  SGD ours({{"weight", zeros()}});
  torch::optim::SGD stock({zeros()}, 1);
  GradScaler scaler(device(), {.growth_interval = 1});
  EXPECT_EQ(scaler.step(ours).outcome(), StepOutcome::kNoGradient);
  EXPECT_EQ(c10::str(scaler.step(stock)), "skipped: no parameter has a gradient");
  scaler.update();
  EXPECT_EQ(scaler.state(), (GradScalerState{.scale = 65536}));
}

TEST_P(Scaling, UnscaleShowsFp16GradientsInFp32) {
  const at::Tensor weight = zeros(at::kHalf);
  SGD optimizer({{"weight", weight}}, {.lr = 1});
  GradScaler scaler(device());
  for (int step = 1; step <= 2; ++step) {
    optimizer.zero_grad(/*set_to_none=*/false);
    scaler.scale((weight.to(at::kFloat) * 0x1p-30).sum()).backward();
    scaler.unscale(optimizer);
    EXPECT_TENSORS(weight.grad(), torch::full({2}, 0x1p-30));
    scaler.step(optimizer);
    scaler.update();
    EXPECT_TENSORS(optimizer.master_weights()["weight"], torch::full({2}, -step * 0x1p-30));
  }
}

TEST_P(Scaling, AnOverflowStandsEvenIfItIsClampedAwayAfterUnscaling) {
  const at::Tensor weight = zeros();
  SGD optimizer({{"weight", weight}});
  GradScaler scaler(device());
  scaler.scale(loss_with(weight, INFINITY)).backward();
  scaler.unscale(optimizer);
  weight.grad().clamp_(-1, 1);
  EXPECT_EQ(scaler.step(optimizer).first_non_finite_parameter(), "weight");
  scaler.update();
  EXPECT_EQ(scaler.get_scale(), 32768);
  EXPECT_TENSORS(weight, torch::zeros({2}));
}

TEST_P(Scaling, StockAdamGetsMastersForNarrowWeights) {
  for (const at::ScalarType type : {at::kHalf, at::kBFloat16}) {
    const at::Tensor weight = zeros(type);
    weight.data().fill_(1);
    const void* storage = weight.data_ptr();
    torch::optim::Adam optimizer({weight}, 0x1p-13);
    GradScaler scaler(device(), {.init_scale = 1024});
    // Each step is the rate, which is too small to move a narrow 1.
    for (int step = 0; step < 64; ++step) iterate(scaler, optimizer, weight, 0x1p-13);
    EXPECT_TENSORS(weight, torch::full({2}, 1 - 0x1p-7));
    EXPECT_EQ(weight.scalar_type(), type);
    EXPECT_EQ(weight.data_ptr(), storage);
  }
}

TEST_P(Scaling, SparseRowsAreSummedAndThenChecked) {
  for (const bool fused : {true, false}) {
    torch::nn::Embedding table(torch::nn::EmbeddingOptions(3, 1).sparse(true));
    torch::nn::init::zeros_(table->weight);
    table->to(device());
    SGD ours(table->named_parameters(), {.lr = 1});
    torch::optim::SGD stock(table->parameters(), 1);
    torch::optim::Optimizer& optimizer = fused ? static_cast<torch::optim::Optimizer&>(ours) : stock;
    GradScaler scaler(device(), {.init_scale = 2, .dynamic = false});
    for (const double gradient : {1e38, 1.0}) {
      optimizer.zero_grad();
      scaler.scale((table(torch::tensor({1, 1, 1, 1}).to(device())) * gradient).sum()).backward();
      EXPECT_EQ(scaler.step(optimizer).applied(), gradient == 1);
      scaler.update();
    }
    EXPECT_TENSORS(table->weight.flatten(), torch::tensor({0.0, -4.0, 0.0}));
  }
}

std::atomic<int> scalar_reads = 0;

TEST_P(Scaling, NeverWaitsForTheDeviceWithOurOptimizers) {
  const at::Tensor weight = zeros(at::kHalf);
  AdamW optimizer({{"weight", weight}}, {.max_grad_norm = 1});
  optimizer.enable_ema(0.9);
  GradScaler scaler(device());
  const kernels::Counters before = backend().counters();
  scalar_reads = 0;
  const at::CallbackHandle counting = at::addGlobalCallback(
      at::RecordFunctionCallback([](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        if (std::string_view(call.name()) == "aten::_local_scalar_dense") ++scalar_reads;
        return nullptr;
      }));

  std::optional<StepResult> last;
  forbid_cuda_waits(true);
  for (const double gradient : {1e-2, 1e9, 1e-2, 1e-2}) last = iterate(scaler, optimizer, weight, gradient);
  forbid_cuda_waits(false);
  EXPECT_EQ(scalar_reads, 0);
  EXPECT_EQ(backend().counters().waits, before.waits);

  // Both counters do count.
  const int64_t once = GetParam() == BackendName::kCpu ? 0 : 1;
  EXPECT_TRUE(last->applied());
  EXPECT_EQ(scaler.get_scale(), 32768);
  EXPECT_EQ(backend().counters().waits - before.waits, once);
  EXPECT_LT(weight[0].item<float>(), 0);
  EXPECT_EQ(scalar_reads, 1);
  at::removeCallback(counting);

  const auto launches = [](const kernels::Counters& all) {
    return all.measure_launches + all.decide_launches + all.commit_launches;
  };
  EXPECT_EQ(launches(backend().counters()) - launches(before), once * 4 * 3);
}

TEST_P(Scaling, GoesOnFromALoadedState) {
  const at::Tensor weight = zeros();
  SGD optimizer({{"weight", weight}});
  GradScaler scaler(device(), {.growth_interval = 5});
  scaler.load_state({.scale = 32, .clean_streak = 4});
  iterate(scaler, optimizer, weight, 1);
  EXPECT_EQ(scaler.state(), (GradScalerState{.scale = 64}));
  EXPECT_ERROR("loaded scale must be between", scaler.load_state({.scale = NAN}));
}

TEST(GradScalerOptions, AreChecked) {
  EXPECT_ERROR("growth_factor must be finite and at least 1, but is 0.5", GradScaler(at::kCPU, {.growth_factor = 0.5}));
  EXPECT_ERROR("backoff_factor must be above 0 and below 1, but is 1", GradScaler(at::kCPU, {.backoff_factor = 1}));
  EXPECT_ERROR("growth_interval must be at least 1, but is 0", GradScaler(at::kCPU, {.growth_interval = 0}));
  EXPECT_ERROR("init_scale must be between min_scale (1)", GradScaler(at::kCPU, {.init_scale = 0.5}));
  EXPECT_ERROR("init_scale must be a positive number", GradScaler(at::kCPU, {.init_scale = NAN}));
  EXPECT_ERROR("cuda:99 does not exist", GradScaler({at::kCUDA, 99}));
}

}  // namespace
}  // namespace ampguard::testing
