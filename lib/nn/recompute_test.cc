#include "ampguard/nn/recompute.h"

#include <torch/torch.h>

#include "ampguard/amp/autocast.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;

class Recomputing : public LibraryTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(Recomputing);

TEST_P(Recomputing, NestsReusesABlockAndGoesBackwardTwice) {
  const auto results = [&](bool recomputed) {
    torch::manual_seed(7);
    nn::Sequential block(nn::Linear(3, 3), nn::BatchNorm1d(3), nn::Dropout(0.25), nn::Tanh());
    block->to(device());
    using Forward = std::function<Tensors(const Tensors&)>;
    const auto through = [&](const Forward& forward, const Tensors& in) {
      return recomputed ? recompute(*block, forward, in) : forward(in);
    };
    const Forward once = [&](const Tensors& in) { return Tensors{block->forward(in[0])}; };
    const Forward twice = [&](const Tensors& in) { return through(once, through(once, in)); };
    const at::Tensor loss = through(once, through(twice, {torch::randn({6, 3}, device())}))[0].square().sum();
    loss.backward({}, /*retain_graph=*/true);
    loss.backward();
    NamedTensors all = gradients_of(*block);
    all.update(copies_of(block->named_buffers()));
    all.insert("next random number", torch::rand({}, device()));
    return all;
  };
  EXPECT_TENSORS(results(true), results(false), {.absolute = 1e-5, .relative = 1e-5});
}

TEST_P(Recomputing, GivesThePlainRunsGradientsBuffersAndRandomState) {
  for (const at::ScalarType precision : {at::kFloat, at::kHalf, at::kBFloat16}) {
    const auto results = [&](bool recomputed) {
      torch::manual_seed(7);
      nn::Sequential first(nn::Linear(3, 8), nn::BatchNorm1d(8), nn::Dropout(0.5));
      nn::Sequential second(nn::Linear(8, 8), nn::Dropout(0.5), nn::Linear(8, 2));
      nn::ModuleList both(first, second);
      both->to(device());
      int passes = 0;
      at::Tensor hidden = torch::randn({6, 3}, device());
      for (nn::Sequential* block : {&first, &second}) {
        const Autocast autocast(device(), precision);
        const auto forward = [&passes, block, precision](const Tensors& in) {
          ++passes;
          const at::Tensor output = (*block)->forward(in[0]);
          EXPECT_EQ(output.scalar_type(), precision);
          return Tensors{output, output.argmax()};
        };
        hidden = (recomputed ? recompute(**block, forward, {hidden}) : forward({hidden}))[0];
      }
      hidden.to(at::kFloat).square().sum().backward();
      EXPECT_EQ(passes, recomputed ? 4 : 2);
      NamedTensors all = gradients_of(*both);
      all.update(both->named_buffers());
      all.insert("next random number", torch::rand({}, device()));
      return all;
    };
    EXPECT_TENSORS(results(true), results(false));
  }
}

TEST_P(Recomputing, ChangesNoGradientOfAnAwkwardBlock) {
  const auto results = [&](bool recomputed) {
    torch::manual_seed(7);
    nn::Linear inner(2, 2);
    nn::Linear side(2, 2);
    nn::Linear foreign(2, 2);
    nn::Sequential block(inner, side, nn::Dropout(0.5));
    nn::ModuleList all(block, foreign);
    all->to(device());
    // The factor shows a hook that runs twice, which a clamp alone may hide.
    inner->weight.register_hook([](const at::Tensor& gradient) { return gradient.clamp(-1, 1) * 2; });
    const at::Tensor input = foreign(torch::randn({3, 2}, device()));
    const at::Tensor captured = foreign(input.detach().clone()).tanh();
    const auto forward = [&](const Tensors& in) {
      const at::Tensor hidden = torch::dropout(inner(in[0].mul_(2)), 0.5, block->is_training());
      const at::Tensor unused = (side(hidden) * 0).sqrt();
      return Tensors{foreign(in[1].defined() ? in[1] : hidden) * captured, at::Tensor(), unused};
    };
    const Tensors outputs =
        recomputed ? recompute(*block, forward, {input, at::Tensor()}) : forward({input, at::Tensor()});
    block->eval();
    (inner(outputs[0]) * input).square().sum().backward();
    EXPECT_FALSE(side->weight.grad().defined() || outputs[1].defined());
    return gradients_of(*all);
  };
  EXPECT_TENSORS(results(true), results(false), {.absolute = 1e-5, .relative = 1e-5});
}

TEST_P(Recomputing, DrawsAnRnnsMasksAgainWithoutARepeatable) {
  at::globalContext().setDeterministicAlgorithms(false, false);
  nn::LSTM block(nn::LSTMOptions(2, 8).num_layers(2).dropout(0.5));
  block->to(device());
  Tensors outputs;
  const auto forward = [&](const Tensors& in) { return Tensors{outputs.emplace_back(std::get<0>(block(in[0])))}; };
  const at::Tensor input = torch::ones({3, 4, 2}, device());
  block(input);
  for (int pass = 0; pass < 2; ++pass) recompute(*block, forward, {input})[0].sum().backward();
  ASSERT_EQ(outputs.size(), 4);
  EXPECT_TRUE(outputs[1].equal(outputs[0]));
  EXPECT_TRUE(outputs[3].equal(outputs[2]));
  EXPECT_FALSE(outputs[2].equal(outputs[0]));
}

TEST_P(Recomputing, RefusesASecondDerivative) {
  nn::Tanh block;
  const at::Tensor input = torch::ones({}, device()).requires_grad_();
  const at::Tensor output = recompute(*block, [&](const Tensors& in) { return Tensors{block(in[0])}; }, {input})[0];
  EXPECT_ERROR("recompute() has no second derivatives", torch::autograd::grad({output}, {input}, {}, true, true));
}

}  // namespace
}  // namespace ampguard::testing
