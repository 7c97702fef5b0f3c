// This header has a pre-norm transformer that predicts the next event and the wait for it, and seven failures that are
// planted in it. An event is a token and the gap of time before it.
#pragma once

#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <cmath>
#include <limits>
#include <vector>

#include "ampguard/testing/planted_failure.h"

namespace ampguard::testing {
namespace planted_transformer {

enum class Fault {
  kNone,
  kLeftPadding,  // The causal mask and the padding mask together leave a query no key.
  kLongGap,      // A gap scales the second block's input, until its scores do not fit fp16.
  kBannedToken,  // The entropy multiplies a probability of 0 by its log.
  kNegativeGap,  // Two events are out of order, so a decay overflows.
  kZeroGap,      // A call of where() hides a division by 0 in forward, but not in backward.
  kTinyWait,     // A relative error divides by a target near 0.
  kTooLong,      // The batch has more time steps than the model has positions.
};

constexpr int64_t kRows = 8;
constexpr int64_t kSteps = 8;
constexpr int64_t kBadRow = 3;
constexpr int64_t kBadStep = 4;
constexpr int64_t kPositions = 10;
constexpr int64_t kWidth = 16;
constexpr int64_t kHeads = 2;
constexpr int64_t kTokens = 12;
constexpr int64_t kPadding = 0;
constexpr double kShortestGap = 0.5;
constexpr double kLongestGap = 1.5;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The other faults are planted in the variant that calls scaled_dot_product_attention.
inline bool attends_by_hand(Fault planted) {
  return planted == Fault::kLeftPadding || planted == Fault::kLongGap || planted == Fault::kBannedToken;
}

struct Embeddings : torch::nn::Module {
  explicit Embeddings(Fault planted) : fault(planted) {}

  at::Tensor forward(const at::Tensor& ids) {
    if (fault == Fault::kTooLong) return tokens(ids) + positions.slice(0, 0, ids.size(1));
    return tokens(ids) + positions.index_select(0, torch::arange(ids.size(1), ids.options()).clamp_max(kPositions - 1));
  }

  Fault fault;
  torch::nn::Embedding tokens = register_module("tokens", torch::nn::Embedding(kTokens, kWidth));
  at::Tensor positions = register_parameter("positions", 0.1 * torch::randn({kPositions, kWidth}));
};

struct Decay : torch::nn::Module {
  explicit Decay(Fault planted) : fault(planted) {}

  at::Tensor forward(const at::Tensor& x, const at::Tensor& gaps) const {
    return x * (-rate * (fault == Fault::kNegativeGap ? gaps : gaps.clamp_min(0))).exp();
  }

  Fault fault;
  at::Tensor rate = register_parameter("rate", torch::ones({kWidth}));
};

struct PerSecond : torch::nn::Module {
  explicit PerSecond(Fault planted) : fault(planted) {}

  at::Tensor forward(const at::Tensor& x, const at::Tensor& gaps) const {
    return torch::where(gaps > 0, x / (fault == Fault::kZeroGap ? gaps : gaps.clamp_min(kShortestGap)), 0.0);
  }

  Fault fault;
};

struct Attention : torch::nn::Module {
  // The keys start as the queries do, so a token's score with itself is positive.
  explicit Attention(bool by_hand) : is_by_hand(by_hand) { key->weight.detach().copy_(query->weight.detach()); }

  at::Tensor forward(const at::Tensor& x, const at::Tensor& allowed) {
    const auto heads = [](const at::Tensor& y) { return y.unflatten(-1, {kHeads, -1}).transpose(1, 2); };
    const at::Tensor q = heads(query(x));
    const at::Tensor k = heads(key(x));
    const at::Tensor v = heads(value(x));
    at::Tensor mixed;
    if (is_by_hand) {
      const at::Tensor scores = q.matmul(k.transpose(-2, -1)) / std::sqrt(q.size(-1));
      mixed = scores.masked_fill(~allowed, -kInfinity).softmax(-1).matmul(v);
    } else {
      mixed = at::scaled_dot_product_attention(q, k, v, allowed);
    }
    return output(mixed.transpose(1, 2).flatten(2));
  }

  bool is_by_hand;
  torch::nn::Linear query = register_module("query", torch::nn::Linear(kWidth, kWidth));
  torch::nn::Linear key = register_module("key", torch::nn::Linear(kWidth, kWidth));
  torch::nn::Linear value = register_module("value", torch::nn::Linear(kWidth, kWidth));
  torch::nn::Linear output = register_module("output", torch::nn::Linear(kWidth, kWidth));
};

inline torch::nn::LayerNorm make_norm() { return torch::nn::LayerNorm(torch::nn::LayerNormOptions({kWidth})); }

struct Block : torch::nn::Module {
  explicit Block(bool by_hand) : attention(register_module("attention", std::make_shared<Attention>(by_hand))) {}

  // If `gain` is defined, it scales the attention's input, as in an adaptive layer norm.
  at::Tensor forward(at::Tensor x, const at::Tensor& allowed, const at::Tensor& gain = {}) {
    const at::Tensor normed = attention_norm(x);
    x = x + dropout(attention->forward(gain.defined() ? normed * gain : normed, allowed));
    return x + dropout(down(torch::gelu(up(feed_forward_norm(x)))));
  }

  torch::nn::LayerNorm attention_norm = register_module("attention_norm", make_norm());
  std::shared_ptr<Attention> attention;
  torch::nn::LayerNorm feed_forward_norm = register_module("feed_forward_norm", make_norm());
  torch::nn::Linear up = register_module("up", torch::nn::Linear(kWidth, kWidth));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(kWidth, kWidth));
  torch::nn::Dropout dropout = register_module("dropout", torch::nn::Dropout(0.1));
};

struct Transformer : torch::nn::Module {
  Transformer(Fault planted, bool by_hand) : fault(planted) {
    for (int block = 0; block < 2; ++block) blocks->push_back(std::make_shared<Block>(by_hand));
  }

  // Returns the logits of the next tokens, and the waits for them.
  std::pair<at::Tensor, at::Tensor> forward(const at::Tensor& tokens, const at::Tensor& gaps) {
    const at::Tensor places = torch::arange(tokens.size(1), tokens.options());
    at::Tensor allowed = (places <= places.unsqueeze(1)) & (tokens != kPadding).unsqueeze(1).unsqueeze(1);
    if (fault != Fault::kLeftPadding) allowed = allowed | (places == places.unsqueeze(1));

    at::Tensor x = embeddings->forward(tokens);
    x = x + decay->forward(x, gaps);
    x = x + per_second->forward(x, gaps);
    x = blocks->at<Block>(0).forward(x, allowed);
    x = blocks->at<Block>(1).forward(x, allowed, fault == Fault::kLongGap ? gaps : gaps.clamp(0, kLongestGap));
    x = final_norm(x);
    return {token_head(x).to(at::kFloat), wait_head(x).to(at::kFloat).squeeze(-1)};
  }

  Fault fault;
  std::shared_ptr<Embeddings> embeddings = register_module("embeddings", std::make_shared<Embeddings>(fault));
  std::shared_ptr<Decay> decay = register_module("decay", std::make_shared<Decay>(fault));
  std::shared_ptr<PerSecond> per_second = register_module("per_second", std::make_shared<PerSecond>(fault));
  torch::nn::ModuleList blocks = register_module("blocks", torch::nn::ModuleList());
  torch::nn::LayerNorm final_norm = register_module("final_norm", make_norm());
  torch::nn::Linear token_head = register_module("token_head", torch::nn::Linear(kWidth, kTokens));
  torch::nn::Linear wait_head = register_module("wait_head", torch::nn::Linear(kWidth, 1));
};

inline PlantedModel build(Fault planted, bool mended) {
  const auto model = std::make_shared<Transformer>(mended ? Fault::kNone : planted, attends_by_hand(planted));
  return {model, [model, planted](const Batch& batch) -> Loss {
            const auto [logits, waits] = model->forward(batch[0], batch[1].unsqueeze(-1));
            const at::Tensor& true_waits = batch[3];
            const at::Tensor& banned = batch[4];
            const at::Tensor log_p = logits.masked_fill(banned, -kInfinity).log_softmax(-1);
            const at::Tensor surprise = -log_p.gather(-1, batch[2].unsqueeze(-1)).squeeze(-1);
            const at::Tensor entropy =
                -(log_p.exp() * (model->fault == Fault::kBannedToken ? log_p : log_p.masked_fill(banned, 0))).sum(-1);
            const at::Tensor divisor =
                model->fault == Fault::kTinyWait ? true_waits : true_waits.clamp_min(kShortestGap);
            const at::Tensor losses = surprise - 0.01 * entropy + (waits - true_waits).abs() / divisor;
            // The spike's divisor is fixed, because a mean over a few events is noisy enough to be a spike itself.
            if (planted == Fault::kTinyWait) return losses.sum() / (kRows * kSteps);
            return {losses.mean(), losses.numel()};
          }};
}

// A batch has tokens, gaps, next tokens, waits, and a mask of the tokens that may not come next.
inline Batch draw_batch(Fault planted, bool is_bad) {
  const Fault fault = is_bad ? planted : Fault::kNone;
  const int64_t steps = fault == Fault::kTooLong ? kPositions + 2 : kSteps;
  at::Tensor tokens = torch::randint(kPadding + 1, kTokens, {kRows, steps}, at::kLong);
  at::Tensor gaps = torch::empty({kRows, steps}).uniform_(kShortestGap, kLongestGap);
  const at::Tensor next_tokens = torch::randint(kPadding + 1, kTokens, {kRows, steps}, at::kLong);
  at::Tensor waits = torch::empty({kRows, steps}).uniform_(kShortestGap, kLongestGap);
  at::Tensor banned = torch::zeros({kRows, steps, kTokens}, at::kBool);
  tokens.masked_fill_(torch::arange(steps) >= torch::randint(kBadStep + 1, steps + 1, {kRows, 1}, at::kLong), kPadding);

  if (fault == Fault::kLeftPadding) tokens[kBadRow][0] = kPadding;
  if (fault == Fault::kLongGap) gaps[kBadRow][kBadStep] = 3600;
  if (fault == Fault::kBannedToken) banned[kBadRow][kBadStep][kPadding] = true;
  if (fault == Fault::kNegativeGap) gaps[kBadRow][kBadStep] = -120;
  if (fault == Fault::kZeroGap) gaps[kBadRow][kBadStep] = 0;
  if (fault == Fault::kTinyWait) waits[kBadRow][kBadStep] = 1e-7;
  return {tokens, gaps, next_tokens, waits, banned};
}

}  // namespace planted_transformer

inline std::vector<PlantedFailure> transformer_failures() {
  using enum planted_transformer::Fault;
  using enum FailureKind;
  const auto plant = [](std::string name, planted_transformer::Fault fault, at::ScalarType precision, FailureKind kind,
                        Cause cause, std::string operation, std::string module, int64_t steps = 1) {
    return PlantedFailure{.name = std::move(name),
                          .build = [fault](bool mended) { return planted_transformer::build(fault, mended); },
                          .batch = [fault](bool is_bad) { return planted_transformer::draw_batch(fault, is_bad); },
                          .precision = precision,
                          .kind = kind,
                          .cause = cause,
                          .operation = std::move(operation),
                          .module = std::move(module),
                          .steps = steps};
  };
  return {
      plant("wholly_masked_query", kLeftPadding, at::kFloat, kNonFiniteLoss, Cause::kModelFault, "aten::softmax",
            "blocks.0.attention"),
      plant("score_overflow", kLongGap, at::kHalf, kNonFiniteLoss, Cause::kForwardOverflow, "aten::matmul",
            "blocks.1.attention"),
      plant("zero_times_infinity", kBannedToken, at::kBFloat16, kNonFiniteLoss, Cause::kModelFault, "aten::mul", ""),
      plant("exp_overflow", kNegativeGap, at::kBFloat16, kNonFiniteLoss, Cause::kModelFault, "aten::exp", "decay"),
      plant("hidden_by_where", kZeroGap, at::kHalf, kNonFiniteGradient, Cause::kModelFault, "DivBackward0",
            "per_second"),
      plant("loss_spike", kTinyWait, at::kFloat, kSpike, Cause::kSpike, "aten::div", ""),
      plant("longer_than_positions", kTooLong, at::kFloat, kException, Cause::kException, "aten::add", "embeddings",
            planted_transformer::kPositions + 1),
  };
}

}  // namespace ampguard::testing
