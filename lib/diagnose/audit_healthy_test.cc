// Audits sound models of many kinds in fp16 and bf16. None may raise an alarm, or pass by being left unchecked.
#include <gmock/gmock.h>
#include <torch/torch.h>

#include <cmath>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "ampguard/amp/cast_weights.h"
#include "ampguard/diagnose/diagnoser.h"
#include "ampguard/nn/data_parallel.h"
#include "ampguard/nn/recompute.h"
#include "ampguard/testing/on_backend.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;
using at::Tensor;
using ::testing::Contains;
using ::testing::ContainsRegex;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// CUDA tensors may take the composite form of attention, whose mark is a softmax.
constexpr const char* kAttention = "attention(_for_cpu)?$|safe_softmax";
constexpr const char* kAttentionBackward = "attention.*backward|::_softmax_backward_data";

enum class Weights {
  kFp32,
  kNarrow,
  kNarrowWithoutAutocast,  // Norms and softmax then run in the narrow type too.
};

struct Expected {
  std::vector<std::string> checked;  // Each of these regular expressions has to match a checked operator.
  std::vector<Weights> weights = {Weights::kFp32};
  bool draws = false;
  double fp16_scale = 256;
};

Tensor split_heads(const Tensor& x, int64_t heads) { return x.unflatten(-1, {heads, -1}).transpose(1, 2); }
Tensor join_heads(const Tensor& x) { return x.transpose(1, 2).flatten(2); }
Tensor labels(int64_t classes, at::IntArrayRef shape) { return torch::randint(classes, shape, at::kLong); }
Tensor is_padding(at::IntArrayRef lengths, int64_t steps) {
  return torch::arange(steps).unsqueeze(0) >= torch::tensor(lengths).unsqueeze(1);
}
Tensor token_loss(const Tensor& logits, const Tensor& targets, int64_t ignored = -100) {
  return at::cross_entropy_loss(logits.flatten(0, 1), targets.flatten(), {}, at::Reduction::Mean, ignored);
}

class Healthy : public LibraryTest {
 public:
  static constexpr std::array kBackends = {BackendName::kCpu, BackendName::kSimulated};

 protected:
  template <typename Layer>
  Layer add(Layer layer) {
    model.register_module("layer" + std::to_string(model.children().size()), layer);
    return layer;
  }
  nn::Linear linear(int64_t in, int64_t out, bool bias = true) {
    return add(nn::Linear(nn::LinearOptions(in, out).bias(bias)));
  }
  nn::LayerNorm layer_norm(int64_t width) { return add(nn::LayerNorm(nn::LayerNormOptions({width}))); }
  nn::Conv2d conv(const nn::Conv2dOptions& options) { return add(nn::Conv2d(options)); }
  Tensor parameter(const Tensor& value) {
    return model.register_parameter("weight" + std::to_string(model.parameters(false).size()), value);
  }

  // A transformer's block. Its keys have a bias, whose true gradient is 0.
  auto block(int64_t width, bool norm_first) {
    return [norm_first, first = layer_norm(width), second = layer_norm(width), qkv = linear(width, 3 * width),
            out = linear(width, width), up = linear(width, 4 * width),
            down = linear(4 * width, width)](Tensor x, const std::optional<Tensor>& allowed, bool causal) mutable {
      const Tensors parts = qkv(norm_first ? first(x) : x).chunk(3, -1);
      x = x + out(join_heads(at::scaled_dot_product_attention(split_heads(parts[0], 4), split_heads(parts[1], 4),
                                                              split_heads(parts[2], 4), allowed, 0, causal)));
      if (!norm_first) x = first(x);
      x = x + down(at::gelu(up(norm_first ? second(x) : x)));
      return norm_first ? x : second(x);
    };
  }

  void expect_no_alarm(const Batch& batch, const LossFunction& loss, const Expected& expected) {
    model.to(device());
    for (const Weights weights : expected.weights) {
      for (const at::ScalarType type : {at::kHalf, at::kBFloat16}) {
        SCOPED_TRACE(c10::str(type, weights == Weights::kFp32 ? " with fp32 weights" : " with narrow weights",
                              weights == Weights::kNarrowWithoutAutocast ? " and no autocast" : ""));
        const bool autocasts = weights != Weights::kNarrowWithoutAutocast;
        cast_weights(model, weights == Weights::kFp32 ? at::kFloat : type);
        Batch moved;
        for (const Tensor& each : batch)
          moved.push_back(each.to(device(), each.is_floating_point() && !autocasts ? type : each.scalar_type()));
        const DiagnoserOptions options{.precision = autocasts ? type : at::kFloat,
                                       .scale = type == at::kHalf ? expected.fp16_scale : 1};
        expect_a_full_pass(Diagnoser(model, loss, options).audit(moved), expected);
      }
    }
  }

  static void expect_a_full_pass(const Audit& audit, const Expected& expected) {
    EXPECT_TRUE(audit.passed()) << audit.text;
    std::vector<std::string> names;
    names.reserve(audit.checked.size());
    for (const CheckedOperator& each : audit.checked) names.push_back(each.operation);
    for (const std::string& pattern : expected.checked) EXPECT_THAT(names, Contains(ContainsRegex(pattern)));
    for (const UncheckedOperator& each : audit.unchecked)
      EXPECT_TRUE(expected.draws && each.reason == Unchecked::kRandom) << each.operation << ": " << audit.text;
  }

  nn::Module model;
};
AMPGUARD_RUN_ON_EACH_BACKEND(Healthy);

TEST_P(Healthy, MlpWithDeadUnits) {
  nn::Linear first = linear(40, 96), second = linear(96, 96), head = linear(96, 10);
  first->bias.detach().slice(0, 0, 48).fill_(-20);
  const auto loss = [&](const Batch& in) {
    return at::cross_entropy_loss(head(second(first(in[0]).relu()).relu_()), in[1], {}, at::Reduction::Mean, -100, 0.1);
  };
  expect_no_alarm({torch::randn({64, 40}), labels(10, {64})}, loss,
                  {.checked = {"addmm", "::mm", "relu", "threshold_backward", "log_softmax_backward"},
                   .weights = {Weights::kFp32, Weights::kNarrow, Weights::kNarrowWithoutAutocast}});
}

TEST_P(Healthy, DeepResidualMlpWithSubnormalGradients) {
  std::vector<nn::Linear> layers;
  layers.reserve(12);
  for (int index = 0; index < 12; ++index) layers.push_back(linear(32, 32));
  const auto loss = [&](const Batch& in) {
    Tensor x = in[0];
    for (size_t index = 0; index < layers.size(); index += 2) x = x + layers[index + 1](at::mish(layers[index](x)));
    return 1e-3 * at::smooth_l1_loss(x, in[1]);
  };
  expect_no_alarm(
      {torch::randn({32, 32}), torch::randn({32, 32})}, loss,
      {.checked = {"mish$", "mish_backward", "smooth_l1_loss$", "smooth_l1_loss_backward"}, .fp16_scale = 1});
}

TEST_P(Healthy, ResNetWithABiasBeforeBatchNorm) {
  nn::Conv2d stem = conv(nn::Conv2dOptions(3, 16, 3).padding(1)), first = conv(nn::Conv2dOptions(16, 16, 3).padding(1));
  nn::Conv2d second = conv(nn::Conv2dOptions(16, 16, 3).padding(1).bias(false));
  nn::BatchNorm2d a = add(nn::BatchNorm2d(16)), b = add(nn::BatchNorm2d(16)), c = add(nn::BatchNorm2d(16));
  nn::Linear head = linear(16, 5);
  const auto loss = [&](const Batch& in) {
    const Tensor x = at::max_pool2d(a(stem(in[0])).relu_(), 3, 2, 1);
    const Tensor y = c(second(b(first(x)).relu_())).add_(x).relu_();
    return at::cross_entropy_loss(head(at::adaptive_avg_pool2d(y, {1, 1}).flatten(1)), in[1]);
  };
  expect_no_alarm({torch::rand({8, 3, 12, 12}), labels(5, {8})}, loss,
                  {.checked = {"convolution$", "convolution_backward", "batch_norm$", "batch_norm_backward",
                               "max_pool2d_with_indices_backward"},
                   .weights = {Weights::kFp32, Weights::kNarrow}});
}

TEST_P(Healthy, UNetWithDepthwiseAndTransposedConvolutions) {
  nn::Conv2d stem = conv(nn::Conv2dOptions(2, 8, 3).padding(1).padding_mode(torch::kReflect));
  nn::Conv2d depthwise = conv(nn::Conv2dOptions(8, 8, 3).padding(2).dilation(2).groups(8));
  nn::Conv2d head = conv(nn::Conv2dOptions(16, 1, 1));
  nn::GroupNorm norm = add(nn::GroupNorm(2, 8));
  nn::ConvTranspose2d up = add(nn::ConvTranspose2d(nn::ConvTranspose2dOptions(8, 8, 2).stride(2)));
  const auto loss = [&](const Batch& in) {
    const Tensor skip = at::silu(norm(stem(in[0])));
    const Tensor low = at::hardswish(depthwise(at::avg_pool2d(skip, 2)));
    const Tensor high = up(low) + at::upsample_bilinear2d(low, {12, 12}, false);
    return at::binary_cross_entropy_with_logits(head(at::cat({high, skip}, 1)), in[1]);
  };
  expect_no_alarm({torch::randn({4, 2, 12, 12}), torch::rand({4, 1, 12, 12}).round()}, loss,
                  {.checked = {"convolution$", "convolution_backward", "group_norm$", "group_norm_backward",
                               "upsample_bilinear2d_backward", "avg_pool2d_backward"}});
}

TEST_P(Healthy, PreNormTransformerWithPadding) {
  nn::Embedding tokens = add(nn::Embedding(nn::EmbeddingOptions(50, 32).padding_idx(0)));
  auto first = block(32, /*norm_first=*/true), second = block(32, /*norm_first=*/true);
  nn::Linear head = linear(32, 50);
  const auto loss = [&](const Batch& in) {
    const Tensor allowed = in[0].ne(0).unsqueeze(1).unsqueeze(1);
    return token_loss(head(second(first(tokens(in[0]), allowed, false), allowed, false)), in[0], 0);
  };
  expect_no_alarm({(labels(49, {4, 20}) + 1).masked_fill(is_padding({20, 13, 5, 1}, 20), 0)}, loss,
                  {.checked = {kAttention, kAttentionBackward, "layer_norm$", "layer_norm_backward", "gelu_backward",
                               "embedding.*backward"},
                   .weights = {Weights::kFp32, Weights::kNarrowWithoutAutocast}});
}

TEST_P(Healthy, PostNormTransformerOfLibTorch) {
  nn::TransformerEncoder encoder = add(nn::TransformerEncoder(
      nn::TransformerEncoderOptions(nn::TransformerEncoderLayerOptions(32, 4).dim_feedforward(64).dropout(0.1), 2)));
  const auto loss = [&](const Batch& in) {
    return at::mse_loss(encoder->forward(in[0].transpose(0, 1), in[1]).mean(0), in[2]);
  };
  expect_no_alarm({torch::randn({4, 12, 32}), torch::full({12, 12}, -kInfinity).triu(1), torch::randn({4, 32})}, loss,
                  {.checked = {"bmm", "::_softmax$", "::_softmax_backward_data", "layer_norm$", "layer_norm_backward"},
                   .draws = true});
}

TEST_P(Healthy, GptWithATiedEmbedding) {
  nn::Embedding tokens = add(nn::Embedding(200, 32));
  tokens->weight.detach().mul_(0.02);
  const Tensor positions = parameter(0.02 * torch::randn({48, 32}));
  auto only = block(32, /*norm_first=*/true);
  nn::LayerNorm norm = layer_norm(32);
  const auto loss = [&](const Batch& in) {
    const Tensor x = only(tokens(in[0].slice(1, 0, -1)) + positions, std::nullopt, /*causal=*/true);
    return token_loss(at::linear(norm(x), tokens->weight), in[0].slice(1, 1));
  };
  expect_no_alarm({labels(200, {3, 49})}, loss,
                  {.checked = {kAttention, kAttentionBackward, "embedding.*backward", "nll_loss_backward"},
                   .weights = {Weights::kFp32, Weights::kNarrow}});
}

TEST_P(Healthy, DecoderWithRotaryPositionsRmsNormAndSwiGlu) {
  nn::Linear query = linear(32, 32, false), key = linear(32, 16, false), value = linear(32, 16, false);
  nn::Linear gate = linear(32, 80, false), up = linear(32, 80, false), down = linear(80, 32, false);
  const Tensor first = parameter(torch::ones({32})), second = parameter(torch::ones({32}));
  const auto norm = [](const Tensor& x, const Tensor& gain) {
    const Tensor wide = x.to(at::kFloat);
    return gain * (wide * (wide.square().mean(-1, true) + 1e-6).rsqrt()).type_as(x);
  };
  const auto rotate = [](const Tensor& x) {
    const at::TensorOptions options = x.options().dtype(at::kFloat);
    const Tensor angles = at::outer(at::arange(1000, 1024, options), at::pow(1e4, -at::arange(4, options) / 4));
    const Tensor both = at::cat({angles, angles}, -1);
    const Tensors halves = x.chunk(2, -1);
    return x * both.cos().type_as(x) + at::cat({-halves[1], halves[0]}, -1) * both.sin().type_as(x);
  };
  const auto loss = [&](const Batch& in) {
    const Tensor x = norm(in[0], first);
    const Tensor y = in[0] + join_heads(at::scaled_dot_product_attention(
                                 rotate(split_heads(query(x), 4)), rotate(split_heads(key(x), 2)),
                                 split_heads(value(x), 2), {}, 0, /*is_causal=*/true, {}, /*enable_gqa=*/true));
    const Tensor z = norm(y, second);
    return token_loss(y + down(at::silu(gate(z)) * up(z)), in[1]);
  };
  // Trained decoders have a few channels that are far larger than the rest.
  Tensor hidden = torch::randn({2, 24, 32});
  hidden.select(2, 7).mul_(60);
  expect_no_alarm({hidden, labels(32, {2, 24})}, loss,
                  {.checked = {kAttention, kAttentionBackward, "rsqrt", "::cos", "silu$", "silu_backward"},
                   .weights = {Weights::kFp32, Weights::kNarrowWithoutAutocast}});
}

TEST_P(Healthy, VisionTransformer) {
  nn::Conv2d patches = conv(nn::Conv2dOptions(3, 32, 4).stride(4));
  const Tensor summary = parameter(torch::zeros({1, 1, 32})), positions = parameter(0.02 * torch::randn({17, 32}));
  auto only = block(32, /*norm_first=*/false);
  nn::Linear head = linear(32, 10);
  const auto loss = [&](const Batch& in) {
    const Tensor x = at::cat({summary.expand({4, 1, 32}), patches(in[0]).flatten(2).transpose(1, 2)}, 1) + positions;
    return at::cross_entropy_loss(head(only(x, std::nullopt, false).select(1, 0)), in[1]);
  };
  expect_no_alarm({torch::randn({4, 3, 16, 16}), torch::randn({4, 10}).softmax(1)}, loss,
                  {.checked = {"convolution$", "convolution_backward", kAttention, kAttentionBackward},
                   .weights = {Weights::kFp32, Weights::kNarrow}});
}

TEST_P(Healthy, AttentionWithASaturatedSoftmax) {
  nn::Linear query = linear(16, 16), key = linear(16, 16), value = linear(16, 16);
  const auto loss = [&](const Batch& in) {
    const Tensor q = 12 * query(in[0]), k = 12 * key(in[0]), v = value(in[0]);
    const Tensor by_hand = q.matmul(k.mT()).masked_fill(in[1].unsqueeze(1), -kInfinity).softmax(-1).matmul(v);
    const Tensor fused = at::scaled_dot_product_attention(split_heads(q, 2), split_heads(k, 2), split_heads(v, 2));
    return token_loss(30 * (by_hand + join_heads(fused)), in[2]);
  };
  expect_no_alarm({torch::randn({3, 10, 16}), is_padding({10, 6, 1}, 10), labels(16, {3, 10})}, loss,
                  {.checked = {"bmm", "::_softmax$", "::_softmax_backward_data", kAttention, kAttentionBackward},
                   .weights = {Weights::kFp32, Weights::kNarrowWithoutAutocast},
                   .fp16_scale = 1});
}

TEST_P(Healthy, PackedBidirectionalLstmWithCtc) {
  nn::LSTM lstm = add(nn::LSTM(nn::LSTMOptions(10, 16).bidirectional(true).batch_first(true)));
  nn::Linear head = linear(32, 8);
  const std::vector<int64_t> lengths = {9, 12, 7}, target_lengths = {3, 4, 2};
  const auto loss = [&](const Batch& in) {
    const auto packed = nn::utils::rnn::pack_padded_sequence(in[0], torch::tensor(lengths), true, false);
    const Tensor x =
        std::get<0>(nn::utils::rnn::pad_packed_sequence(std::get<0>(lstm->forward_with_packed_input(packed))));
    return at::ctc_loss(head(x).log_softmax(-1), in[1], lengths, target_lengths);
  };
  expect_no_alarm({torch::randn({3, 12, 10}), labels(7, {3, 4}) + 1}, loss,
                  {.checked = {"(lstm|rnn|tanh)", "(lstm|rnn|tanh).*backward", "ctc_loss$", "ctc_loss_backward"}});
}

// On the CPU, an LSTM over rows of one length may run in oneDNN, which has no fp64.
TEST_P(Healthy, StackedLstm) {
  nn::LSTM lstm = add(nn::LSTM(nn::LSTMOptions(6, 24).num_layers(2).batch_first(true)));
  nn::Linear head = linear(24, 1);
  const auto loss = [&](const Batch& in) { return at::mse_loss(head(std::get<0>(lstm(in[0])).select(1, -1)), in[1]); };
  expect_no_alarm({torch::randn({5, 8, 6}), torch::randn({5, 1})}, loss,
                  {.checked = {"(lstm|rnn|tanh)", "(lstm|rnn|tanh).*backward", "mse_loss_backward"}});
}

TEST_P(Healthy, GruEncoderAndDecoderWithAttention) {
  nn::Embedding tokens = add(nn::Embedding(30, 16));
  nn::GRU encoder = add(nn::GRU(nn::GRUOptions(16, 16).batch_first(true)));
  nn::GRUCell decoder = add(nn::GRUCell(32, 16));
  nn::Linear score = linear(16, 1), head = linear(16, 30);
  const auto loss = [&](const Batch& in) {
    const Tensor memory = std::get<0>(encoder(tokens(in[0])));
    Tensor state = memory.select(1, -1);
    Tensors logits;
    for (const Tensor& token : in[1].slice(1, 0, -1).unbind(1)) {
      const Tensor context = (score((memory + state.unsqueeze(1)).tanh()).softmax(1) * memory).sum(1);
      state = decoder(at::cat({tokens(token), context}, 1), state);
      logits.push_back(head(state));
    }
    return token_loss(at::stack(logits, 1), in[1].slice(1, 1));
  };
  expect_no_alarm({labels(30, {4, 6}), labels(30, {4, 4})}, loss,
                  {.checked = {"(gru|rnn|sigmoid)", "(gru|rnn|sigmoid).*backward", "::_softmax_backward_data"}});
}

TEST_P(Healthy, MixtureOfExpertsWithTiesAndAnIdleExpert) {
  nn::Linear router = linear(24, 4);
  router->bias.detach()[3].fill_(-30);
  std::vector<nn::Linear> experts = {linear(24, 24), linear(24, 24), linear(24, 24), linear(24, 24)};
  router->weight.detach()[1].copy_(router->weight.detach()[0]);
  router->bias.detach()[1].copy_(router->bias.detach()[0]);
  const auto loss = [&](const Batch& in) {
    const Tensor logits = router(in[0]);
    const auto [best, chosen] = logits.topk(2);
    const Tensor shares = best.softmax(-1);
    Tensor mixed = at::zeros_like(in[0]);
    for (int64_t index = 0; index < 4; ++index) {
      const Tensors picks = at::where(chosen == index);
      const Tensor part =
          at::gelu(experts[index](in[0].index({picks[0]}))) * shares.index({picks[0], picks[1]}).unsqueeze(1);
      mixed.index_add_(0, picks[0], part.type_as(mixed));
    }
    return at::mse_loss(mixed, in[1]) + 1e-3 * logits.logsumexp(-1).square().mean();
  };
  expect_no_alarm({torch::randn({48, 24}), torch::randn({48, 24})}, loss,
                  {.checked = {"topk", "index_add", "index_put", "scatter", "logsumexp", "gelu_backward"},
                   .weights = {Weights::kFp32, Weights::kNarrow}});
}

TEST_P(Healthy, GraphNetWithScatter) {
  nn::Linear message = linear(24, 12), update = linear(24, 3);
  const auto loss = [&](const Batch& in) {
    const Tensor ends = at::cat({in[0].index_select(0, in[1]), in[0].index_select(0, in[2])}, 1);
    const Tensor sent = at::leaky_relu(message(ends), 0.2);
    const Tensor to = in[2].unsqueeze(1).expand_as(sent), none = sent.new_zeros({40, 12});
    const Tensor received =
        at::cat({none.scatter_add(0, to, sent), none.scatter_reduce(0, to, sent, "amax", false)}, 1);
    return at::cross_entropy_loss(update(at::elu(received)), in[3]);
  };
  // The last nodes have no edge.
  expect_no_alarm({torch::randn({40, 12}), labels(36, {120}), labels(36, {120}), labels(3, {40})}, loss,
                  {.checked = {"scatter_add", "scatter_reduce", "gather", "leaky_relu_backward"}});
}

TEST_P(Healthy, TwoTowersWithAContrastiveLoss) {
  nn::Linear images = linear(48, 24);
  nn::EmbeddingBag words = add(nn::EmbeddingBag(60, 24));
  const Tensor log_scale = parameter(torch::tensor(std::log(100.0F)));
  const auto unit = [](const Tensor& x) { return x / x.norm(2, -1, true).clamp_min(1e-6); };
  const auto loss = [&](const Batch& in) {
    const Tensor logits = log_scale.exp() * unit(images(in[0])).matmul(unit(words(in[1])).t());
    return at::cross_entropy_loss(logits, in[2]) + at::cross_entropy_loss(logits.t(), in[2]);
  };
  expect_no_alarm(
      {torch::randn({32, 48}), labels(60, {32, 5}), torch::arange(32)}, loss,
      {.checked = {"norm", "embedding_bag$", "embedding_bag.*backward", "log_softmax_backward"}, .fp16_scale = 16});
}

TEST_P(Healthy, VariationalAutoencoderWithDropout) {
  nn::Linear encoder = linear(36, 48), posterior = linear(48, 16), decoder = linear(8, 36);
  const auto loss = [&](const Batch& in) {
    const Tensors moments = posterior(at::dropout(at::softplus(encoder(in[0])), 0.2, true)).chunk(2, 1);
    const Tensor code = moments[0] + at::randn_like(moments[0]) * (0.5 * moments[1]).exp();
    const Tensor divergence = -0.5 * (1 + moments[1] - moments[0].square() - moments[1].exp()).sum(1).mean();
    return at::binary_cross_entropy_with_logits(decoder(code), in[0]) + divergence;
  };
  expect_no_alarm({torch::rand({24, 36}).round()}, loss,
                  {.checked = {"::exp", "softplus$", "softplus_backward", "binary_cross_entropy_with_logits"},
                   .weights = {Weights::kFp32, Weights::kNarrow},
                   .draws = true});
}

TEST_P(Healthy, CriticWithAGradientPenalty) {
  nn::Conv2d features = conv(nn::Conv2dOptions(2, 8, 3).stride(2));
  nn::Linear hidden = linear(72, 24), head = linear(24, 1);
  const auto critic = [&](const Tensor& x) { return head(hidden(at::leaky_relu(features(x), 0.2).flatten(1)).tanh()); };
  const auto loss = [&](const Batch& in) {
    const Tensor between = at::lerp(in[0], in[1], 0.3).requires_grad_();
    const Tensor slope = torch::autograd::grad({critic(between).sum()}, {between}, {}, true, /*create_graph=*/true)[0];
    return critic(in[1]).mean() - critic(in[0]).mean() + 10 * (slope.flatten(1).norm(2, 1) - 1).square().mean();
  };
  expect_no_alarm({torch::randn({8, 2, 8, 8}), torch::randn({8, 2, 8, 8})}, loss,
                  {.checked = {"convolution$", "convolution_backward", "tanh_backward", "leaky_relu_backward"}});
}

TEST_P(Healthy, GatedConvolutionsOverASpectrogram) {
  nn::Conv1d first = add(nn::Conv1d(nn::Conv1dOptions(17, 16, 3).dilation(2))), head = add(nn::Conv1d(8, 1, 1));
  nn::InstanceNorm1d norm = add(nn::InstanceNorm1d(nn::InstanceNorm1dOptions(16).affine(true)));
  nn::PReLU activation = add(nn::PReLU());
  const auto loss = [&](const Batch& in) {
    const Tensor frames = in[0].unfold(1, 32, 16) * at::hann_window(32, in[0].options());
    const Tensor spectrum = (at::fft_rfft(frames).abs() + 1e-5).log().transpose(1, 2);
    const Tensor x = activation(at::glu(norm(first(at::constant_pad_nd(spectrum, {4, 0}))), 1));
    return at::l1_loss(head(x).squeeze(1).cumsum(1), in[1]);
  };
  // One recording ends in silence.
  expect_no_alarm({torch::randn({3, 336}).masked_fill(is_padding({336, 336, 150}, 336), 0), torch::randn({3, 20})},
                  loss,
                  {.checked = {"fft", "glu$", "glu_backward", "prelu.*backward", "batch_norm_backward", "cumsum"}});
}

TEST_P(Healthy, RecomputedBlocks) {
  auto first = block(32, /*norm_first=*/true), second = block(32, /*norm_first=*/false);
  nn::Linear stem = linear(8, 32);
  const auto loss = [&](const Batch& in) {
    Tensor x = stem(in[0]);
    for (auto* each : {&first, &second}) {
      const auto forward = [each](const Tensors& y) {
        return Tensors{at::dropout((*each)(y[0], {}, true), 0.1, true)};
      };
      x = recompute(model, forward, {x})[0];
    }
    return token_loss(x, in[1]);
  };
  expect_no_alarm({torch::randn({2, 10, 8}), labels(32, {2, 10})}, loss,
                  {.checked = {kAttention, kAttentionBackward, "gelu$", "gelu_backward"}, .draws = true});
}

TEST_P(Healthy, ReplicasOfDataParallel) {
  const auto build = [] {
    return nn::Sequential(nn::Linear(12, 24), nn::BatchNorm1d(24), nn::SiLU(), nn::Linear(24, 4));
  };
  const auto replica = [&] {
    nn::Sequential copy = build();
    return Replica{copy.ptr(), [copy](const Tensors& in) mutable { return Tensors{copy->forward(in[0])}; }};
  };
  nn::Sequential net = add(build());
  net->to(device());
  DataParallel parallel(*net, replica, devices_in_turn(device(), 2));
  const auto loss = [&](const Batch& in) { return at::cross_entropy_loss(parallel.forward({in[0]})[0], in[1]); };
  expect_no_alarm({torch::randn({18, 12}), labels(4, {18})}, loss,
                  {.checked = {"silu$", "silu_backward", "batch_norm$", "batch_norm_backward"}});
}

}  // namespace
}  // namespace ampguard::testing
