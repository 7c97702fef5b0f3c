// These tests cover steps at the ends of each type's range, and programs that were written for torch::optim.
#include <torch/torch.h>

#include <sstream>

#include "ampguard/ampguard.h"
#include "ampguard/optim/internal/group_settings.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"

namespace ampguard::testing {
namespace {

class Stepping : public LibraryTest {
 protected:
  // The tensor is long enough for vector instructions and for a tail.
  static at::Tensor filled(double value, at::ScalarType type = at::kFloat) {
    return torch::full({19}, value, at::device(device()).dtype(type).requires_grad(true));
  }
  static StepResult step_with(torch::optim::Optimizer& optimizer, const at::Tensor& weight, double gradient) {
    weight.mutable_grad() = torch::full(weight.sizes(), gradient, device());
    return GradScaler(device(), {.enabled = false}).step(optimizer);
  }
  static void expect_all(const at::Tensor& weight, double value, const Tolerance& tolerance = {}) {
    EXPECT_TENSORS(weight, torch::full(weight.sizes(), value, at::kDouble), tolerance);
  }
};
AMPGUARD_RUN_ON_EACH_BACKEND(Stepping);

TEST_P(Stepping, NeverLeavesAnythingInfinite) {
  for (const auto& [type, largest] :
       {std::pair(at::kHalf, 65504.0), {at::kBFloat16, 0x1.fep127}, {at::kFloat, 0x1.fffffep127}}) {
    for (const double rate : {0.0, 1.0, 1e38, 1e300}) {
      const at::Tensor weight = filled(largest, type);
      SGD sgd({{"w", weight}}, {.lr = rate, .momentum = 0.9, .weight_decay = 2, .nesterov = true});
      Adam adam({{"w", weight}}, {.lr = rate, .eps = 0, .weight_decay = 2, .amsgrad = true});
      AdamW adamw({{"w", weight}}, {.lr = rate, .eps = 0});
      for (Optimizer* optimizer : std::array<Optimizer*, 3>{&sgd, &adam, &adamw}) {
        optimizer->enable_ema(0.5);
        for (const double gradient : {0.0, -3e38, -3e38, 1e18, 3e38, 1e-30}) step_with(*optimizer, weight, gradient);
        NamedTensors all = optimizer->state_dict();
        all.insert("weight", weight);
        for (const auto& item : all)
          EXPECT_TRUE(item->isfinite().all().item<bool>()) << item.key() << " of " << type << " at " << rate;
      }
    }
  }
}

TEST_P(Stepping, StopsAWeightAtItsLargestValueAndLeavesAMaskAlone) {
  const at::Tensor weight = filled(65000, at::kHalf);
  SGD ours({{"w", weight}}, {.lr = 1});
  EXPECT_TRUE(step_with(ours, weight, -1000).applied());
  expect_all(weight, 65504);
  torch::optim::SGD stock({weight}, 1);
  step_with(stock, weight, 200000);
  expect_all(weight, -65504);
  weight.data().fill_(-INFINITY);
  step_with(ours, weight, 0);
  expect_all(weight, -INFINITY);
}

TEST_P(Stepping, SkipsAGradientThatCannotBeSquaredUnlessItIsClipped) {
  const at::Tensor weight = filled(0);
  Adam ours({{"other", filled(0)}, {"w", weight}});
  torch::optim::Adam stock({weight});
  EXPECT_EQ(c10::str(step_with(ours, weight, 1e21)), "skipped: the gradient of 'w' is too large to square in fp32");
  EXPECT_FALSE(step_with(stock, weight, 1e21).applied());
  expect_all(weight, 0);
  Adam clipped({{"w", weight}}, {.lr = 0.5, .max_grad_value = 1});
  step_with(clipped, weight, 1e21);
  expect_all(weight, -0.5, {.relative = 1e-6});
}

TEST_P(Stepping, WidensTheStateThatAStockOptimizerMadeBeforeItHadMasters) {
  for (const auto& [gradient, moved_to] : {std::pair(300.0, 0.75), {0.0, 1.0}}) {
    const at::Tensor weight = filled(1, at::kHalf);
    torch::optim::Adagrad optimizer({weight}, 0.25);
    step_with(optimizer, weight, gradient);
    expect_all(weight, moved_to);
  }
}

// PyTorch does the same, because its momentum buffer does not exist until then.
TEST_P(Stepping, BeginsLateMomentumWithTheWholeGradient) {
  const at::Tensor weight = filled(0);
  SGD optimizer({{"w", weight}}, {.lr = 1, .dampening = 0.5});
  step_with(optimizer, weight, 1);
  optimizer.set_group_options(0, {.momentum = 0.5});
  step_with(optimizer, weight, NAN);
  optimizer.load_state_dict(optimizer.state_dict());
  step_with(optimizer, weight, 2);
  optimizer.load_state_dict(optimizer.state_dict());
  step_with(optimizer, weight, 4);
  expect_all(weight, -1 - 2 - (1 + 2));
}

TEST_P(Stepping, FollowsLibTorchsWaysOfChangingAnOptimizer) {
  const auto trained = [](const auto& make) {
    const Tensors weights = {filled(1), filled(1)};
    const auto optimizer = make(weights[0]);
    optimizer->add_param_group({{weights[1]}, std::make_unique<torch::optim::AdamWOptions>(0.25)});
    for (int step = 0; step < 6; ++step) {
      auto& options = dynamic_cast<torch::optim::AdamWOptions&>(optimizer->param_groups()[0].options());
      if (step == 1) options.lr(0.5).betas({0.5, 0.75}).weight_decay(0.25);
      if (step == 2) optimizer->state().erase(weights[1].unsafeGetTensorImpl());
      if (step == 4) optimizer->state().clear();
      for (const at::Tensor& weight : weights) weight.mutable_grad() = torch::full_like(weight, std::sin(step + 1));
      optimizer->step();
    }
    return torch::cat(weights);
  };
  EXPECT_TENSORS(
      trained([](const at::Tensor& weight) { return std::make_unique<AdamW>(NamedTensors{{"w", weight}}); }),
      trained([](const at::Tensor& weight) { return std::make_unique<torch::optim::AdamW>(Tensors{weight}); }),
      {.absolute = 1e-6});
}

TEST_P(Stepping, TakesEmptyGroupsAndPassesOverIntegerParameters) {
  const at::Tensor weight = filled(0);
  SGD optimizer(NamedTensors(), {.lr = 1});
  optimizer.step();
  optimizer.add_group({{"codes", torch::ones({2}, at::device(device()).dtype(at::kByte))}, {"w", weight}});
  optimizer.add_group(NamedTensors());
  step_with(optimizer, weight, 2);
  expect_all(weight, -2);
  torch::optim::LBFGS needs_a_closure({weight});
  EXPECT_ERROR("LBFGS steps with a closure", step_with(needs_a_closure, weight, 1));
}

TEST_P(Stepping, RefusesADamagedArchive) {
  const at::Tensor weight = filled(0);
  SGD optimizer({{"w", weight}}, {.momentum = 0.5});
  constexpr float kTelltale = 1234.5;
  step_with(optimizer, weight, kTelltale);
  std::stringstream file;
  torch::save(optimizer, file);
  std::string bytes = file.str();
  bytes.at(bytes.find(std::string_view(reinterpret_cast<const char*>(&kTelltale), sizeof(kTelltale)))) ^= 1;
  std::stringstream damaged(bytes);
  EXPECT_ERROR("checksum does not match", torch::load(optimizer, damaged));
}

// This is all that a new rule takes, besides its declaration in optimizers.h. It is RMSprop, with alpha as the second
// beta.
internal::GroupPlan plan_rmsprop(const GroupOptions& options) {
  const double alpha = options.betas.value_or(std::pair(0, 0)).second;
  return {.arithmetic = {.beta2 = static_cast<float>(alpha),
                         .one_minus_beta2 = static_cast<float>(1 - alpha),
                         .eps = static_cast<float>(options.eps.value_or(0))},
          .second_moment = true};
}

struct RMSprop : Optimizer {
  static constexpr internal::UpdateRule kRule = {
      .number = 100,
      .name = "RMSprop",
      .plan = plan_rmsprop,
      .stock = internal::stock_types<torch::optim::RMSpropOptions, torch::optim::RMSpropParamState>()};
  explicit RMSprop(const NamedTensors& parameters)
      : Optimizer({{.parameters = parameters}},
                  internal::GroupSettings(kRule, {.lr = 0.01, .betas = {{0, 0.99}}, .eps = 1e-8}).to_stock(), {}, {}) {}
};

TEST_P(Stepping, TakesANewRuleFromOneFile) {
  const Tensors weights = {filled(1), filled(1)};
  RMSprop ours({{"w", weights[0]}});
  torch::optim::RMSprop stock({weights[1]});
  for (const double gradient : {1.0, -3.0, 0.5}) {
    step_with(ours, weights[0], gradient);
    step_with(stock, weights[1], gradient);
    ours.load_state_dict(ours.state_dict());
  }
  EXPECT_TENSORS(weights[0], weights[1], {.absolute = 1e-6});
}

}  // namespace
}  // namespace ampguard::testing
