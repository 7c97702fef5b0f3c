// However a scaled backward pass reaches a leaf, it leaves the gradient that the plain pass would.
#include <torch/torch.h>

#include "ampguard/ampguard.h"
#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/device_cost.h"
#include "ampguard/testing/nested_backward.h"
#include "ampguard/testing/on_backend.h"

namespace ampguard::testing {
namespace {

class TrueGradients : public LibraryTest {
 protected:
  static at::Tensor ones(at::ScalarType type = at::kFloat, int64_t size = 1) {
    return torch::ones({size}, at::device(device()).dtype(type).requires_grad(true));
  }
  static std::unique_ptr<torch::optim::Optimizer> sgd(bool stock, const at::Tensor& weight) {
    if (stock) return std::make_unique<torch::optim::SGD>(Tensors{weight}, 1);
    return std::make_unique<SGD>(NamedTensors{{"weight", weight}}, SGDOptions{.lr = 1});
  }

  GradScaler scaler{device(), {.init_scale = 1024}};
};
AMPGUARD_RUN_ON_EACH_BACKEND(TrueGradients);

TEST_P(TrueGradients, CanBeClippedChangedAndReadWithNoCallOfUnscale) {
  for (const at::ScalarType type : {at::kFloat, at::kHalf, at::kBFloat16}) {
    for (const bool stock : {false, true}) {
      const at::Tensor weight = ones(type);
      const auto optimizer = sgd(stock, weight);
      scaler.scale(weight.sum() * 5).backward();
      EXPECT_EQ(torch::nn::utils::clip_grad_norm_(weight, 10), 5);
      torch::nn::utils::clip_grad_value_(weight, 0.25);
      weight.mutable_grad().add_(weight.detach(), 0.5);
      scaler.step(*optimizer);
      scaler.update();
      EXPECT_TENSORS(torch::cat({weight, weight.grad()}), torch::tensor({0.25, 0.75}));
    }
  }
}

TEST_P(TrueGradients, AreSummedInFp32OrWiderOverScaledAndPlainPasses) {
  for (const at::ScalarType type : {at::kBFloat16, at::kFloat, at::kDouble}) {
    const at::Tensor weight = ones(type);
    scaler.scale(weight.sum() * 256).backward();
    scaler.scale(weight.sum()).backward();
    (weight.sum() * 2).backward();
    (scaler.scale(weight.sum() * 4) + scaler.scale(weight.sum() * 8)).backward();
    EXPECT_EQ(weight.grad().item<double>(), 271);
  }
}

TEST_P(TrueGradients, AreNotWrittenIntoMemoryThatSomethingElseHolds) {
  const at::Tensor a = ones(at::kFloat, 4);
  const at::Tensor b = ones(at::kFloat, 4);
  const at::Tensor c = ones(at::kFloat, 4);
  const at::Tensor sum = a.view({2, 2}) + b.view({2, 2}) + c.view({2, 2});
  at::Tensor seen;
  sum.register_hook([&](const at::Tensor& gradient) { seen = gradient; });
  scaler.scale((sum * 3).sum()).backward();
  a.grad().mul_(2);
  EXPECT_TENSORS(torch::stack({a.grad()[0], b.grad()[0], c.grad()[0], seen[0][0]}), torch::tensor({6, 3, 3, 3072}));
}

TEST_P(TrueGradients, AnOverflowOutlivesAnyWriteButNotAFreshStart) {
  const std::vector<std::function<void(at::Tensor&)>> writes = {
      [](at::Tensor& gradient) { gradient.data().clamp_(-1, 1); },
      [](at::Tensor& gradient) { gradient = gradient.nan_to_num(1, 1, -1); }};
  for (const at::ScalarType type : {at::kHalf, at::kDouble}) {
    for (const auto& write : writes) {
      const at::Tensor weight = ones(type);
      const auto optimizer = sgd(type == at::kDouble, weight);
      const auto overflow = [&] { scaler.scale(weight.to(at::kHalf).sum() * 4096).backward(); };
      scaler.load_state({.scale = 1024});
      overflow();
      write(weight.mutable_grad());
      scaler.scale(weight.sum()).backward();
      write(weight.mutable_grad());
      EXPECT_FALSE(scaler.step(*optimizer).applied());
      scaler.update();
      EXPECT_EQ(scaler.get_scale(), 512);
      overflow();
      optimizer->zero_grad(/*set_to_none=*/false);
      scaler.scale(weight.sum()).backward();
      scaler.step(*optimizer);
      scaler.update();
      EXPECT_EQ(weight.item<double>(), 0);
    }
  }
}

TEST_P(TrueGradients, AreWhatAHookOnALeafClipsAndItCannotHideAnOverflow) {
  const at::Tensor weight = ones(at::kHalf);
  SGD optimizer({{"weight", weight}}, {.lr = 1});
  weight.register_hook([](const at::Tensor& gradient) { return gradient.clamp(-2, 2); });
  for (const double gradient : {0.5, 8.0, 4096.0}) {
    scaler.scale(weight.sum() * gradient).backward();
    EXPECT_EQ(scaler.step(optimizer).applied(), gradient < 64);
    scaler.update();
  }
  EXPECT_EQ(weight.item<double>(), 1 - 0.5 - 2);
}

TEST_P(TrueGradients, OneThatNoLongerFitsItsLeafIsRefused) {
  const at::Tensor weight = ones();
  scaler.scale(weight.sum()).backward();
  weight.set_data(ones(at::kFloat, 64).detach());
  EXPECT_ERROR("its gradient so far is [1]", scaler.scale((weight * 2).sum()).backward());
}

TEST_P(TrueGradients, APassThatThrowsOrIsRefusedChangesNone) {
  const at::Tensor weight = ones();
  const at::Tensor late = ones();
  const at::Tensor hidden = late * 1;
  hidden.register_hook([](const at::Tensor& /*gradient*/) { throw std::runtime_error("halfway"); });
  scaler.scale(weight.sum()).backward();
  EXPECT_ERROR("halfway", scaler.scale((hidden + weight).sum()).backward());
  EXPECT_ERROR("scaled and unscaled", (scaler.scale(weight.sum()) + weight.sum()).backward());
  EXPECT_ERROR("scaled and unscaled", scaler.scale(scaler.scale(weight.sum())).backward());
  EXPECT_EQ(weight.grad().item<double>(), 1);

  // Terms that share no leaf do not mix.
  const GradScaler other(device(), {.init_scale = 4});
  (scaler.scale(weight.sum()) + other.scale(late.sum() * 3)).backward();
  EXPECT_TENSORS(torch::cat({weight.grad(), late.grad()}), torch::tensor({2, 3}));
}

TEST_P(TrueGradients, AScaledOneThatIsSetByHandIsRefusedUntilItIsUnscaled) {
  const at::Tensor weight = ones();
  SGD optimizer({{"weight", weight}}, {.lr = 1});
  const auto scaled_gradient = [&] { return torch::autograd::grad({scaler.scale(weight.sum() * 3)}, {weight}); };
  weight.mutable_grad() = scaled_gradient()[0] * 0.5;
  EXPECT_ERROR("still carries the loss scale", scaler.step(optimizer));
  scaler.scale(weight.sum()).backward();
  EXPECT_ERROR("still carries the loss scale", optimizer.step());
  optimizer.zero_grad();
  weight.mutable_grad() = scaler.unscaled(scaled_gradient())[0];
  scaler.step(optimizer);
  scaler.update();
  optimizer.zero_grad(/*set_to_none=*/false);
  weight.grad().data().copy_(scaled_gradient()[0]);
  EXPECT_ERROR("still carries the loss scale", scaler.step(optimizer));
  EXPECT_EQ(weight.item<double>(), -2);
}

TEST_P(TrueGradients, AScaledRootGradientIsRefused) {
  const at::Tensor weight = ones();
  SGD optimizer({{"weight", weight}});
  (weight * 3).backward(scaler.scale(torch::ones({1}, device())));
  EXPECT_ERROR("still carries the loss scale", scaler.step(optimizer));
}

// The loss is w^2, so the penalty is 4 w^2 and the gradient 10 w.
TEST_P(TrueGradients, PyTorchsGradientPenaltyAndASecondDerivativeWork) {
  const at::Tensor weight = ones();
  SGD optimizer({{"weight", weight}}, {.lr = 1});
  for (const double wanted : {-9, 81}) {
    const at::Tensor loss = weight.square().sum();
    const at::Tensor inner = torch::autograd::grad({scaler.scale(loss)}, {weight}, {}, true, /*create_graph=*/true)[0];
    optimizer.zero_grad(/*set_to_none=*/false);
    scaler.scale(loss + (inner / scaler.get_scale()).square().sum()).backward();
    scaler.step(optimizer);
    scaler.update();
    EXPECT_EQ(weight.item<double>(), wanted);
  }
  const at::Tensor other = ones();
  scaler.scale(other.pow(3).sum()).backward({}, /*retain_graph=*/true, /*create_graph=*/true);
  EXPECT_EQ(torch::autograd::grad({other.grad().sum()}, {other})[0].item<double>(), 6);
  other.mutable_grad().reset();
}

TEST_P(TrueGradients, ReachTheLeavesOfAReentrantCheckpoint) {
  const at::Tensor input = ones();
  const Tensors weight = {(ones().detach() * 3).requires_grad_()};
  for (int pass = 0; pass < 2; ++pass)
    scaler.scale((Reentrant::apply(Reentrant::apply(input, &weight), &weight) + weight[0]).sum()).backward();
  EXPECT_TENSORS(torch::cat({input.grad(), weight[0].grad()}), torch::tensor({2 * 9, 2 * 7}));
}

TEST_P(TrueGradients, AreWhatAHookClipsInAReentrantCheckpoint) {
  const Tensors weight = {ones()};
  weight[0].register_hook([](const at::Tensor& gradient) { return gradient.clamp(-2, 2); });
  for (const double gradient : {0.5, 8.0}) scaler.scale(Reentrant::apply(ones(), &weight).sum() * gradient).backward();
  EXPECT_EQ(weight[0].grad().item<double>(), 0.5 + 2);
}

TEST_P(TrueGradients, AreThereForAReducersHookAndOnlyForTheInputsThatAreNamed) {
  const at::Tensor weight = ones();
  const at::Tensor other = ones();
  const at::Tensor loss = (weight * other).sum() * 3;
  double seen = 0;
  const auto hook = internal::when_gradient_arrives(weight, [&] { seen = weight.grad().item<double>(); });
  scaler.scale(loss).backward({}, std::nullopt, /*create_graph=*/false, Tensors{weight});
  EXPECT_EQ(seen, 3);
  EXPECT_FALSE(other.grad().defined());
}

class TrueGradientsCost : public SimulatedTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(TrueGradientsCost);

TEST_P(TrueGradientsCost, IsTheSameNumberOfLaunchesForAnyNumberOfTensors) {
  const auto extra_launches = [&](int count) {
    const GradScaler scaler(device());
    Tensors weights;
    for (int index = 0; index < count; ++index) {
      const auto options = at::device(device()).dtype(index % 2 == 0 ? at::kFloat : at::kBFloat16);
      weights.push_back(torch::ones({3}, options.requires_grad(true)));
    }
    const auto launches_of = [&](bool scales) {
      at::Tensor loss = torch::zeros({}, device());
      for (const at::Tensor& weight : weights) {
        weight.mutable_grad().reset();
        loss = loss + (weight * 2).sum();
      }
      if (scales) loss = scaler.scale(loss);
      return count_of(simulator::launches, [&] { loss.backward(); });
    };
    return launches_of(true) - launches_of(false);
  };
  EXPECT_EQ(extra_launches(40), extra_launches(2));
}

}  // namespace
}  // namespace ampguard::testing
