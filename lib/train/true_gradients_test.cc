// A Trainer's loss scale reaches neither a hook on a parameter, nor a leaf that is not its optimizer's.
#include <torch/torch.h>

#include "ampguard/testing/assertions.h"
#include "ampguard/testing/nested_backward.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/rank_training.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;

// At this scale, a gradient of 64 or more overflows fp16.
constexpr GradScalerOptions kScale = {.init_scale = 1024};

at::Tensor clamped(const at::Tensor& gradient) { return gradient.clamp(-2, 2); }

class TrainersGradients : public LibraryTest {
 protected:
  at::Tensor ones(at::ScalarType type = at::kFloat) const {
    return torch::ones({1}, at::device(device()).dtype(type).requires_grad(true));
  }
  static Batch slope(double value) { return {torch::full({1}, value)}; }

  nn::Module model;
};
AMPGUARD_RUN_ON_EACH_BACKEND(TrainersGradients);

TEST_P(TrainersGradients, AHookClipsTrueOnesAndCannotHideAnOverflow) {
  for (const at::ScalarType type : {at::kHalf, at::kFloat}) {
    for (const bool stock : {false, true}) {
      const at::Tensor weight = ones(type);
      weight.register_hook(clamped);
      std::unique_ptr<torch::optim::Optimizer> optimizer = std::make_unique<torch::optim::SGD>(Tensors{weight}, 1);
      if (!stock) optimizer = std::make_unique<SGD>(Tensors{weight}, SGDOptions{.lr = 1});
      const auto loss = [&](const Batch& batch) { return weight.to(at::kHalf).sum() * batch[0].item<double>(); };
      Trainer trainer(model, *optimizer, loss, {.scaler = kScale});
      for (const double gradient : {0.5, 8.0, 4096.0}) trainer.train_batch(slope(gradient));
      EXPECT_EQ(weight.item<double>(), 1 - 0.5 - 2);
      EXPECT_EQ(trainer.scaler().get_scale(), 512);
    }
  }
}

TEST_P(TrainersGradients, AHookOnASparseOneSeesItTrueAsUnderAScaler) {
  const at::Tensor table = torch::zeros({3, 1}, device()).requires_grad_();
  std::vector<double> seen;
  table.register_hook([&](const at::Tensor& gradient) { seen.push_back(gradient.to_dense().sum().item<double>()); });
  const auto loss = [&](const Batch& /*batch*/) {
    return torch::embedding(table, torch::tensor({1, 1}).to(device()), -1, false, /*sparse=*/true).sum() * 3;
  };
  torch::optim::SGD optimizer({table}, 1);
  Trainer(model, optimizer, loss, {.scaler = kScale}).train_batch(slope(0));
  GradScaler scaler(device(), kScale);
  scaler.scale(loss({})).backward();
  scaler.step(optimizer);
  EXPECT_THAT(seen, ::testing::ElementsAre(6, 6));
  EXPECT_TENSORS(table.flatten(), torch::tensor({0, -12, 0}));
}

TEST_P(TrainersGradients, AreTrueInAReentrantCheckpoint) {
  const Tensors clipped = {ones()};
  const Tensors plain = {ones()};
  const Tensors other = {ones()};
  const at::Tensor input = ones();
  clipped[0].register_hook(clamped);
  SGD optimizer(Tensors{input, clipped[0], plain[0]}, {.lr = 1});
  const auto loss = [&](const Batch& /*batch*/) {
    return Reentrant::apply(Reentrant::apply(Reentrant::apply(input, &clipped), &plain), &other).sum() * 8;
  };
  Trainer(model, optimizer, loss, {.scaler = kScale}).train_batch(slope(0));
  EXPECT_TENSORS(torch::cat({input, clipped[0], plain[0], other[0].grad()}), torch::tensor({-7, -1, -7, 8}));
}

TEST_P(TrainersGradients, ACompressedSparseLeafGetsATrueOne) {
  const at::Tensor weight = torch::ones({2, 1}, device()).requires_grad_();
  const at::Tensor adjacency = torch::eye(2).to_sparse_csr().requires_grad_();
  adjacency.register_hook([](const at::Tensor& gradient) { return gradient * 2; });
  SGD optimizer(Tensors{weight}, {.lr = 1});
  const auto loss = [&](const Batch& /*batch*/) { return adjacency.values().sum().to(device()) * weight.sum(); };
  // The weights add up to 2 in the first batch, and to -2 in the second.
  Trainer trainer(model, optimizer, loss, {.scaler = kScale});
  trainer.train_batch(slope(0));
  EXPECT_TENSORS(adjacency.grad().to_dense(), torch::eye(2) * 4);
  trainer.train_batch(slope(0));
  EXPECT_TENSORS(adjacency.grad().to_dense(), torch::zeros({2, 2}));
}

TEST_P(TrainersGradients, AnotherLeafGetsTheSumOfTrueOnesWhileTheScaleMoves) {
  const at::Tensor weight = ones();
  const at::Tensor other = ones();
  SGD optimizer(Tensors{weight}, {.lr = 1});
  Trainer trainer(model, optimizer,
                  [&](const Batch& batch) { return (weight + other).sum() * batch[0].item<double>(); },
                  {.scaler = GradScalerOptions{.init_scale = 1024, .growth_interval = 1}});
  for (const double gradient : {1, 2, 4}) trainer.train_batch(slope(gradient));
  EXPECT_EQ(other.grad().item<double>(), 7);
  EXPECT_EQ(weight.item<double>(), 1 - 7);
}

TEST_P(TrainersGradients, ASecondOptimizerStepsOnTrueOnesAndLeavesTheScaleAlone) {
  const at::Tensor weight = ones();
  const at::Tensor other = ones(at::kHalf);
  SGD optimizer(Tensors{weight}, {.lr = 1});
  SGD second(Tensors{other}, {.lr = 1});
  Trainer trainer(model, optimizer,
                  [&](const Batch& batch) { return (weight + other).sum() * batch[0].item<double>(); },
                  {.scaler = kScale});
  for (const double gradient : {1, 4096, 2}) {
    trainer.train_batch(slope(gradient));
    second.step();
  }
  EXPECT_EQ(other.item<double>(), 1 - 1 - 2);
  EXPECT_EQ(weight.item<double>(), 1 - 1 - 4096 - 2);
  EXPECT_EQ(trainer.scaler().get_scale(), 1024);
}

TEST_P(TrainersGradients, AStockSecondOptimizerSkipsAnOverflowThroughADisabledScaler) {
  const at::Tensor weight = ones();
  const at::Tensor other = ones(at::kHalf);
  SGD optimizer(Tensors{weight}, {.lr = 1});
  torch::optim::SGD second({other}, 1);
  GradScaler guard(device(), {.enabled = false});
  Trainer trainer(model, optimizer,
                  [&](const Batch& batch) { return (weight + other).sum() * batch[0].item<double>(); },
                  {.scaler = kScale});
  for (const double gradient : {1, 4096, 2}) {
    trainer.train_batch(slope(gradient));
    guard.step(second);
    guard.update();
  }
  EXPECT_EQ(other.item<double>(), 1 - 1 - 2);
}

// The two micro-batches have gradients of 1 and 8, and the mean of 1 and 2 is applied.
TEST_P(TrainersGradients, AHookClipsEachMicroBatchThroughReplicasAndRecomputation) {
  for (const bool replicates : {false, true}) {
    nn::Linear layer(nn::LinearOptions(1, 1).bias(false));
    layer->weight.data().zero_();
    layer->to(device());
    layer->weight.register_hook(clamped);
    const auto factory = [] {
      nn::Linear copy(nn::LinearOptions(1, 1).bias(false));
      return Replica{copy.ptr(), [copy](const Tensors& in) mutable { return Tensors{copy(in[0])}; }};
    };
    DataParallel parallel(*layer, factory, {device(), device()});
    const auto loss = [&](const Batch& batch) {
      const at::Tensor rows = batch[0].to(device()).expand({2, 1});
      const auto forward = [&](const Tensors& in) { return Tensors{layer(in[0])}; };
      return (replicates ? parallel.forward({rows}) : recompute(*layer, forward, {rows}))[0].mean();
    };
    SGD optimizer(layer->named_parameters(), {.lr = 1});
    Trainer(layer, optimizer, loss, {.accumulate = 2, .scaler = kScale}).fit(std::vector{slope(1), slope(8)});
    EXPECT_EQ(layer->weight.item<double>(), -1.5);
  }
}

TEST_P(TrainersGradients, AWindowThatRunsAgainAddsToAnotherLeafOnce) {
  const at::Tensor weight = ones(at::kHalf);
  const at::Tensor other = ones();
  SGD optimizer(Tensors{weight}, {.lr = 1});
  Trainer trainer(model, optimizer,
                  [&](const Batch& batch) { return (weight + other).sum() * batch[0].item<double>(); },
                  {.scaler = kScale, .retry_overflow = true});
  trainer.train_batch(slope(64));
  EXPECT_EQ(weight.item<double>(), 1 - 64);
  EXPECT_EQ(other.grad().item<double>(), 64);
}

// Each rank clips its own gradient, of 1 or 8, and the mean of 1 and 2 is applied.
TEST_P(TrainersGradients, AreTrueOnRanksHoweverTheModelIsSplit) {
  on_ranks(2, device(), [](const SharedRanks& ranks) {
    for (const Split split : kAllSplits) {
      nn::Linear layer(nn::LinearOptions(2, 1).bias(false));
      layer->weight.data().zero_();
      layer->to(ranks->device());
      layer->weight.register_hook(clamped);
      const at::Tensor input = torch::full({1, 2}, ranks->rank() == 0 ? 1 : 8, ranks->device()).to(at::kFloat);
      input.requires_grad_();
      SGD optimizer(layer->named_parameters(), {.lr = 1});
      const auto loss = [&](const Batch& /*batch*/) {
        const Gathered gathered(*layer);
        return layer(input).sum();
      };
      Trainer trainer(layer, optimizer, loss, with_ranks({.scaler = kScale}, ranks, split, {layer.get()}));
      for (int step = 0; step < 2; ++step) trainer.train_batch(slope(0));
      EXPECT_TENSORS(input.grad(), torch::full({1, 2}, -1.5));
    }
  });
}

}  // namespace
}  // namespace ampguard::testing
