#include "ampguard/amp/autocast.h"

#include <ATen/ThreadLocalState.h>
#include <ATen/autocast_mode.h>
#include <torch/torch.h>

#include <future>
#include <limits>

#include "ampguard/amp/cast_weights.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/rnn_watch.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;

class Autocasting : public LibraryTest {
 protected:
  static at::ScalarType product_type() {
    return torch::ones({2, 2}, device()).mm(torch::ones({2, 2}, device())).scalar_type();
  }
};
AMPGUARD_RUN_ON_EACH_BACKEND(Autocasting);

TEST_P(Autocasting, NestsAndRestores) {
  {
    const Autocast outer(device(), at::kHalf);
    for (const at::ScalarType type : {at::kBFloat16, at::kFloat}) {
      const Autocast inner(device(), type);
      EXPECT_EQ(product_type(), type);
    }
    EXPECT_EQ(product_type(), at::kHalf);
  }
  EXPECT_EQ(product_type(), at::kFloat);
  EXPECT_TRUE(at::autocast::is_autocast_cache_enabled());
}

TEST_P(Autocasting, NeverServesAStaleCast) {
  nn::Conv2d conv(nn::Conv2dOptions(1, 1, 1).bias(false));
  conv->to(device());
  const Autocast fp16(device(), at::kHalf);
  for (const float weight : {1.0F, 2.0F}) {
    conv->weight.data().fill_(weight);
    EXPECT_EQ(conv(torch::ones({1, 1, 1, 1}, device())).item<float>(), weight);
  }
}

TEST_P(Autocasting, NeverServesAStaleCastInBackward) {
  const at::Tensor weight = torch::ones({1, 1}, device()).requires_grad_();
  for (const float value : {1.0F, 2.0F}) {
    weight.data().fill_(value);
    const at::Tensor input = torch::ones({1, 1}, device()).requires_grad_();
    input.register_hook([&](const at::Tensor& gradient) { return gradient.mm(weight).to(at::kFloat); });
    {
      const Autocast fp16(device(), at::kHalf);
      input.sum().backward();
    }
    EXPECT_EQ(input.grad().item<float>(), value);
  }
  const at::Tensor later = torch::ones({}, device()).requires_grad_();
  later.register_hook([](const at::Tensor& /*gradient*/) { EXPECT_TRUE(at::autocast::is_autocast_cache_enabled()); });
  later.neg().backward();
}

TEST_P(Autocasting, NeverMakesCudnnRepackAnRnnsWeights) {
  for (const at::ScalarType weights : {at::kFloat, at::kHalf, at::kBFloat16}) {
    for (const at::ScalarType precision : {at::kHalf, at::kBFloat16}) {
      SCOPED_TRACE(c10::str(weights, " weights under ", precision));
      nn::LSTM lstm(nn::LSTMOptions(3, 4).num_layers(2));
      lstm->to(device());
      cast_weights(*lstm, weights);
      const Autocast autocast(device(), precision);
      const RnnWatch watch;
      EXPECT_EQ(std::get<0>(lstm(torch::ones({2, 1, 3}, device()))).scalar_type(), precision);
      EXPECT_EQ(watch.repacks(), 0);
    }
  }
}

TEST_P(Autocasting, KeepsSumsSoftmaxAndLossesInFp32) {
  const at::Tensor large = torch::full({4, 1000}, 300, torch::device(device()).dtype(at::kHalf));
  const Autocast fp16(device(), at::kHalf);
  EXPECT_EQ(large.sum().item<double>(), 1.2e6);
  EXPECT_EQ(large.sum(1)[0].item<double>(), 3e5);
  EXPECT_EQ(large.pow(2)[0][0].item<double>(), 9e4);
  EXPECT_EQ(large.softmax(1).scalar_type(), at::kFloat);
  EXPECT_EQ(large.log_softmax(1).scalar_type(), at::kFloat);
  EXPECT_FLOAT_EQ(torch::mse_loss(large, -large).item<float>(), 3.6e5);
  EXPECT_EQ(large.to(at::kLong).sum().scalar_type(), at::kLong);
  EXPECT_EQ(large.to(at::kDouble).sum().scalar_type(), at::kDouble);
}

TEST_P(Autocasting, RunsAnLstmPackedOrNot) {
  nn::LSTM lstm(3, 4);
  lstm->to(device());
  const at::Tensor input = torch::randn({5, 2, 3}, device());
  const auto outputs = [&] {
    const auto packed = [&](int shorter) {
      const auto sequences = nn::utils::rnn::pack_padded_sequence(input, torch::tensor({5, shorter}));
      return std::get<0>(lstm->forward_with_packed_input(sequences)).data();
    };
    return torch::cat({std::get<0>(lstm(input)).flatten(0, 1), packed(5), packed(3)});
  };
  const at::Tensor exact = outputs();
  exact.sum().backward();
  const NamedTensors exact_gradients = gradients_of(*lstm);
  for (const auto& [type, spacing] : {std::pair(at::kHalf, 0x1p-10), std::pair(at::kBFloat16, 0x1p-7)}) {
    lstm->zero_grad();
    at::Tensor narrow;
    {
      const Autocast autocast(device(), type);
      narrow = outputs();
    }
    narrow.sum().backward();
    EXPECT_EQ(narrow.scalar_type(), type);
    EXPECT_TENSORS(narrow, exact, {.relative_l2_error = 2 * spacing});
    EXPECT_TENSORS(gradients_of(*lstm), exact_gradients, {.relative_l2_error = 4 * spacing});
  }
}

TEST(CpuRules, FollowThreadLocalStateAndLeaveStockAutocastAlone) {
  const auto sum_type = [] { return torch::ones({2}, at::kBFloat16).sum().scalar_type(); };
  {
    const Autocast bf16(at::kCPU, at::kBFloat16);
    const auto worker = [&, state = at::ThreadLocalState()] {
      const at::ThreadLocalStateGuard guard(state);
      return sum_type();
    };
    EXPECT_EQ(std::async(std::launch::async, worker).get(), at::kFloat);
  }
  at::autocast::set_autocast_enabled(at::kCPU, true);
  EXPECT_EQ(sum_type(), at::kBFloat16);
  // Stock autocast still reaches the products inside an operator that we have a rule for.
  EXPECT_EQ(nn::RNNCell(2, 2)(torch::ones({1, 2})).scalar_type(), at::kBFloat16);
  at::autocast::set_autocast_enabled(at::kCPU, false);
}

TEST(CpuRules, CoverEveryOperatorThatHasARuleForCuda) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  int with_a_rule = 0;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !op->hasKernelForDispatchKey(c10::DispatchKey::AutocastCUDA) ||
        name.name.find("cudnn") != std::string::npos)
      continue;
    ++with_a_rule;
    EXPECT_TRUE(op->hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU) || name.name == "aten::miopen_rnn") << name;
  }
  EXPECT_GT(with_a_rule, 100);
}

TEST_P(Autocasting, MixesWidenedResultsWithNarrowOnes) {
  const at::Tensor scores = torch::tensor({0, 1, 2, 2}).to(device(), at::kHalf);
  const at::Tensor group = torch::tensor({0, 0, 1, 1}).to(device());
  const at::Tensor sums = torch::tensor({1 + std::exp(1.0), 2 * std::exp(2.0)});
  const Autocast fp16(device(), at::kHalf);
  EXPECT_TENSORS(scores.new_zeros({2}).scatter_add(0, group, scores.exp()), sums, {.relative = 1e-6});
  EXPECT_EQ(scores.view({2, 2}).mv(scores.exp().narrow(0, 0, 2)).scalar_type(), at::kHalf);
  EXPECT_EQ(torch::rms_norm(scores, {4}, scores.exp()).scalar_type(), at::kFloat);
  if (device().is_cuda()) return;  // On CUDA, LibTorch refuses these too.
  EXPECT_TENSORS(scores.new_zeros({2}).index_add(0, group, scores.exp()), sums, {.relative = 1e-6});
  EXPECT_TENSORS(scores.new_zeros({2}).scatter_add_(0, group, scores.exp()), sums, {.relative = 0x1p-10});
}

TEST_P(Autocasting, CopiesByIndexBetweenTypes) {
  const at::Tensor target = torch::tensor({1, 2}).to(device(), at::kBFloat16);
  const at::Tensor source = torch::tensor({257}).to(device(), at::kFloat);
  const at::Tensor index = torch::tensor({1}).to(device());
  const at::Tensor mask = torch::tensor({false, true}).to(device());
  const Autocast bf16(device(), at::kBFloat16);
  for (const at::Tensor& copy :
       {target.index_copy(0, index, source), target.scatter(0, index, source), target.masked_scatter(mask, source)}) {
    EXPECT_TENSORS(copy, torch::tensor({1.0, 257.0}));
  }
  Tensors places = {target.clone(), target.clone(), target.clone(), target.clone()};
  places[0].index_copy_(0, index, source);
  places[1].scatter_(0, index, source);
  places[2].masked_scatter_(mask, source);
  places[3].index_put_({index}, source);
  EXPECT_TENSORS(torch::stack(places), torch::tensor({1.0, 256.0}).expand({4, 2}));
}

TEST_P(Autocasting, SaturatesAMasksConstant) {
  const at::Tensor mask = torch::tensor({false, true}).to(device());
  const double lowest = std::numeric_limits<float>::lowest();
  const std::vector<std::tuple<at::ScalarType, c10::Scalar, double>> fills = {
      {at::kHalf, -1e9, -65504},         {at::kHalf, 1e9, 65504},           {at::kHalf, -1000000000, -65504},
      {at::kHalf, -1e4, -1e4},           {at::kHalf, -INFINITY, -INFINITY}, {at::kBFloat16, lowest, -0x1.fep127},
      {at::kBFloat16, -0x1p30, -0x1p30}, {at::kFloat, lowest, lowest}};
  for (const auto& [type, constant, expected] : fills) {
    const Autocast autocast(device(), type == at::kFloat ? at::kHalf : type);
    SCOPED_TRACE(c10::str(constant.toDouble(), " in ", type));
    const at::Tensor scores = torch::ones({2}, torch::device(device()).dtype(type)).requires_grad_();
    const at::Tensor filled =
        torch::stack({scores.masked_fill(mask, constant), scores.clone().masked_fill_(mask, constant),
                      torch::where(mask, constant, scores), torch::where(~mask, scores, constant)});
    EXPECT_EQ(filled.scalar_type(), type);
    EXPECT_TENSORS(filled, torch::tensor({1.0, expected}, at::kDouble).expand({4, 2}));
    filled.backward(torch::ones_like(filled));
    EXPECT_TENSORS(scores.grad(), torch::tensor({4.0, 0.0}));
  }
}

TEST_P(Autocasting, LeavesMasksAndCopiesAloneUnderStockAutocast) {
  const at::Tensor scores = torch::ones({1}, torch::device(device()).dtype(at::kHalf));
  at::autocast::set_autocast_enabled(device().type(), true);
  EXPECT_ERROR("without overflow", scores.masked_fill(scores > 0, -1e9));
  EXPECT_ERROR("same dtype", scores.index_copy_(0, torch::tensor({0}).to(device()), scores.to(at::kFloat)));
  at::autocast::set_autocast_enabled(device().type(), false);
}

TEST(AutocastOptions, AreChecked) {
  EXPECT_ERROR("dtype must be Half, BFloat16 or Float, but is Double", const Autocast guard(at::kCPU, at::kDouble));
  EXPECT_ERROR("cuda:99 does not exist", const Autocast guard({at::kCUDA, 99}, at::kHalf));
}

TEST_P(Autocasting, CastWeightsLeavesBuffersAndNormalisationAlone) {
  nn::Sequential model(nn::Linear(2, 2), nn::BatchNorm1d(2),
                       nn::BatchNorm1d(nn::BatchNorm1dOptions(2).track_running_stats(false)));
  model->register_buffer("positions", torch::arange(1000, 1003, at::kFloat));
  model->to(device());
  const NamedTensors buffers = copies_of(model->named_buffers());
  cast_weights(*model, at::kBFloat16);
  EXPECT_TENSORS(model->named_buffers(), buffers);
  EXPECT_EQ(model->named_buffers()["1.num_batches_tracked"].scalar_type(), at::kLong);
  EXPECT_EQ(model->forward(torch::randn({3, 2}).to(device(), at::kBFloat16)).scalar_type(), at::kBFloat16);
  EXPECT_EQ(model->named_buffers()["1.running_mean"].scalar_type(), at::kFloat);
  EXPECT_EQ(model->named_parameters()["2.weight"].scalar_type(), at::kFloat);
}

}  // namespace
}  // namespace ampguard::testing
