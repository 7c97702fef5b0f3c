// These tests show that the simulated devices compute what the CPU does, and differ from it where a GPU would.
#include <ATen/autocast_mode.h>
#include <gmock/gmock.h>
#include <torch/torch.h>

#include <thread>

#include "simulator/simulator.h"

namespace ampguard::simulator {
namespace {

namespace nn = torch::nn;
using ::testing::HasSubstr;

const at::Device kFirst("cuda:0");
const at::Device kSecond("cuda:1");

class Operators : public ::testing::Test {
 protected:
  void TearDown() override { EXPECT_THAT(take_findings(), ::testing::IsEmpty()); }

  // Compares the output and all gradients, in fp64, between the CPU and the second device.
  template <class Module, class Forward>
  static void expect_as_on_the_cpu(Module module, const at::Tensor& input, const Forward& forward) {
    const auto results_on = [&](at::Device device) {
      module->zero_grad();
      module->to(device, at::kDouble);
      const at::Tensor output = forward(module, input.to(device, input.is_floating_point() ? at::kDouble : at::kLong));
      EXPECT_EQ(output.device(), device);
      output.square().sum().backward();
      std::vector<at::Tensor> all = {output.flatten()};
      for (const at::Tensor& weight : module->parameters()) all.push_back(weight.grad().to_dense().flatten());
      return torch::cat(all).cpu();
    };
    const at::Tensor expected = results_on(at::kCPU);
    EXPECT_TRUE(results_on(kSecond).allclose(expected, 1e-10, 1e-12)) << module->name();
  }

  Scope devices;
};

TEST_F(Operators, GiveTheCpusResults) {
  const auto plain = [](auto& module, const at::Tensor& input) { return module->forward(input); };
  expect_as_on_the_cpu(nn::Sequential(nn::Conv2d(2, 3, 2), nn::BatchNorm2d(3), nn::MaxPool2d(2),
                                      nn::LayerNorm(nn::LayerNormOptions({2}))),
                       torch::randn({2, 2, 5, 5}), plain);
  expect_as_on_the_cpu(nn::Embedding(nn::EmbeddingOptions(4, 2).sparse(true)), torch::tensor({1, 3, 1}), plain);
  expect_as_on_the_cpu(nn::GRUCell(2, 3), torch::randn({4, 2}), plain);
  expect_as_on_the_cpu(nn::LSTMCell(2, 3), torch::randn({4, 2}),
                       [](auto& cell, const at::Tensor& input) { return std::get<0>(cell(input)); });
}

TEST_F(Operators, RunEveryKindOfRnnFromItsFlatBuffer) {
  const auto both_ways = [](auto& rnn, const at::Tensor& input) {
    const auto packed = nn::utils::rnn::pack_padded_sequence(input, torch::tensor({4, 2}));
    return torch::cat(
        {std::get<0>(rnn(input)).flatten(0, 1), std::get<0>(rnn->forward_with_packed_input(packed)).data()});
  };
  const at::Tensor input = torch::randn({4, 2, 3});
  expect_as_on_the_cpu(nn::LSTM(nn::LSTMOptions(3, 4).num_layers(2).bidirectional(true).proj_size(2)), input,
                       both_ways);
  expect_as_on_the_cpu(nn::GRU(nn::GRUOptions(3, 4).num_layers(2).bias(false).batch_first(true)), input, both_ways);
  expect_as_on_the_cpu(nn::RNN(nn::RNNOptions(3, 4).nonlinearity(torch::kReLU)), input, both_ways);
  expect_as_on_the_cpu(nn::RNN(3, 4), input, both_ways);
}

struct Warnings : c10::WarningHandler {
  void process(const c10::Warning& warning) override { text += warning.msg(); }
  std::string text;
};

TEST_F(Operators, HoldRnnsToCudnnsDemands) {
  nn::GRU gru(2, 2);
  gru->to(kFirst);
  const at::Tensor input = torch::ones({1, 2, 2}, kFirst);
  const auto warnings_of_forward = [&] {
    Warnings warnings;
    const c10::WarningUtils::WarningHandlerGuard guard(&warnings);
    gru(input);
    return warnings.text;
  };
  EXPECT_EQ(warnings_of_forward(), "");
  gru->parameters()[1].set_data(gru->parameters()[1].detach().clone());
  EXPECT_THAT(warnings_of_forward(), HasSubstr("not in cuDNN's layout"));
  gru->flatten_parameters();
  EXPECT_EQ(warnings_of_forward(), "");

  EXPECT_THAT([&] { gru(input, input.transpose(1, 2)); },
              ::testing::ThrowsMessage<c10::Error>(HasSubstr("hx is not contiguous")));
  gru->eval();
  EXPECT_THAT([&] { std::get<0>(gru(input)).sum().backward(); },
              ::testing::ThrowsMessage<c10::Error>(HasSubstr("only be called in training mode")));
}

TEST_F(Operators, DrawFromEachDevicesOwnGenerator) {
  const auto draw = [](at::Device device) { return torch::dropout(torch::rand({64}, device), 0.5, true).cpu(); };
  torch::manual_seed(3);
  const at::Tensor on_cpu = draw(at::kCPU);
  const at::Tensor on_second = draw(kSecond);
  torch::manual_seed(3);
  EXPECT_FALSE(draw(kFirst).equal(draw(kFirst)));
  EXPECT_TRUE(draw(kSecond).equal(on_second));
  EXPECT_TRUE(draw(at::kCPU).equal(on_cpu));
}

TEST_F(Operators, FollowCudasAutocastAndThreads) {
  const at::Tensor scores = torch::tensor({0.0, 0.0}).to(kFirst, at::kHalf).requires_grad_();
  at::autocast::set_autocast_enabled(at::kCUDA, true);
  const at::Tensor shares = scores.softmax(0);
  at::autocast::set_autocast_enabled(at::kCUDA, false);
  EXPECT_EQ(shares.scalar_type(), at::kFloat);
  std::thread::id backwards_thread = std::this_thread::get_id();
  shares.register_hook([&](const at::Tensor& /*gradient*/) { backwards_thread = std::this_thread::get_id(); });
  shares[0].backward();
  EXPECT_TRUE(scores.grad().cpu().equal(torch::tensor({0.25, -0.25}, at::kHalf)));
  EXPECT_NE(backwards_thread, std::this_thread::get_id());
}

TEST_F(Operators, ResizeAnOutputUnderItsViewsAndLeaveFreshMemoryPoisoned) {
  at::Tensor output = torch::empty({1}, kSecond);
  EXPECT_TRUE(output.isnan().item<bool>());
  const at::Tensor view = output.view({1, 1});
  output.resize_({0});
  torch::arange_out(output, 5, 9000, 1);
  EXPECT_EQ(output.device(), kSecond);
  EXPECT_EQ(output[-1].item<float>(), 8999);
  EXPECT_EQ(view.item<float>(), 5);
}

}  // namespace
}  // namespace ampguard::simulator
