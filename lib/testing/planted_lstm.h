// This header has an LSTM that tags spoken words, and seven failures that are planted in it.
#pragma once

#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/rnn.h>
#include <torch/nn/utils/rnn.h>

#include <limits>
#include <vector>

#include "ampguard/testing/planted_failure.h"

namespace ampguard::testing {
namespace planted_lstm {

enum class Fault {
  kNone,
  kUnknownWord,     // A word is beyond the vocabulary.
  kForbiddenTag,    // The loss is the log of a probability, and the true tag has none.
  kOnlyStopWords,   // The mean over a sentence's content words is 0/0.
  kNanSound,        // The batch has a NaN.
  kDroppedWord,     // Dropout empties a word's vector, which is then normalized.
  kZeroVector,      // A new word's vector starts at 0, so normalizing it multiplies its gradient by 1e12.
  kNoFullSentence,  // Unpacking pads to the longest sentence, which is shorter than the batch.
};

constexpr int64_t kRows = 6;
constexpr int64_t kSteps = 9;
constexpr int64_t kBadRow = 3;
constexpr int64_t kBadStep = 4;
constexpr int64_t kWidth = 12;
constexpr int64_t kHidden = 8;
constexpr int64_t kSounds = 4;
constexpr int64_t kTags = 5;
constexpr int64_t kPadding = 0;  // Both a word and a tag have this number.
constexpr int64_t kStopWord = 1;
constexpr int64_t kWords = 24;
constexpr int64_t kNewWord = kWords - 1;

inline int64_t row_axis_for(Fault planted) {
  return planted == Fault::kNanSound || planted == Fault::kForbiddenTag ? 1 : 0;
}

struct UnitNorm : torch::nn::Module {
  explicit UnitNorm(Fault planted) : fault(planted) {}

  at::Tensor forward(const at::Tensor& x) const {
    if (fault == Fault::kDroppedWord) return x * x.square().sum(-1, true).rsqrt();
    return x / x.norm(2, -1, true).clamp_min(fault == Fault::kZeroVector ? 1e-12 : 1.0);
  }

  Fault fault;
};

struct MeanPool : torch::nn::Module {
  explicit MeanPool(Fault planted) : fault(planted) {}

  at::Tensor forward(const at::Tensor& states, const at::Tensor& mask, int64_t time_axis) const {
    const at::Tensor count = mask.unsqueeze(-1).sum(time_axis, true);
    const at::Tensor total = (states * mask.unsqueeze(-1)).sum(time_axis, true);
    return total / (fault == Fault::kOnlyStopWords ? count : count.clamp_min(1));
  }

  Fault fault;
};

// The head never predicts the padding tag.
struct TagHead : torch::nn::Module {
  TagHead() { penalty[kPadding] = -1e4; }

  at::Tensor forward(const at::Tensor& x) { return linear(x).to(at::kFloat) + penalty; }

  torch::nn::Linear linear = register_module("linear", torch::nn::Linear(2 * kHidden + kWidth, kTags));
  at::Tensor penalty = register_buffer("penalty", torch::zeros({kTags}));
};

struct Tagger : torch::nn::Module {
  Tagger(Fault planted, int64_t axis_of_rows) : fault(planted), row_axis(axis_of_rows), time_axis(1 - axis_of_rows) {
    embedding->weight.detach()[kNewWord].zero_();
  }

  // The result is true for each word that is not padding.
  at::Tensor mask_of(const at::Tensor& words, const at::Tensor& lengths) const {
    return torch::arange(words.size(time_axis), lengths.options()).unsqueeze(row_axis) < lengths.unsqueeze(time_axis);
  }

  at::Tensor forward(const at::Tensor& words, const at::Tensor& sounds, const at::Tensor& lengths) {
    namespace rnn = torch::nn::utils::rnn;
    const int64_t steps = words.size(time_axis);
    const bool batch_first = row_axis == 0;
    const at::Tensor known = fault == Fault::kUnknownWord ? words : words.clamp_max(kNewWord);
    const at::Tensor heard = acoustic(fault == Fault::kNanSound ? sounds : sounds.nan_to_num());
    const at::Tensor x = norm->forward(dropout(embedding(known))) + heard;

    const auto packed = rnn::pack_padded_sequence(x, lengths.clamp_max(steps).cpu(), batch_first, false);
    const auto total_length = fault == Fault::kNoFullSentence ? std::nullopt : std::optional(steps);
    const at::Tensor states = std::get<0>(
        rnn::pad_packed_sequence(std::get<0>(lstm->forward_with_packed_input(packed)), batch_first, 0, total_length));
    const at::Tensor joined = torch::cat({states.to(x.scalar_type()), x}, -1);
    return head->forward(joined + pool->forward(joined, mask_of(words, lengths) & (words > kStopWord), time_axis));
  }

  Fault fault;
  int64_t row_axis;
  int64_t time_axis;
  torch::nn::Embedding embedding = register_module("embedding", torch::nn::Embedding(kWords, kWidth));
  torch::nn::Dropout dropout = register_module("dropout", torch::nn::Dropout(0.5));
  std::shared_ptr<UnitNorm> norm = register_module("norm", std::make_shared<UnitNorm>(fault));
  torch::nn::Linear acoustic = register_module("acoustic", torch::nn::Linear(kSounds, kWidth));
  torch::nn::LSTM lstm =
      register_module("lstm", torch::nn::LSTM(torch::nn::LSTMOptions(kWidth, kHidden).bidirectional(true)));
  std::shared_ptr<MeanPool> pool = register_module("pool", std::make_shared<MeanPool>(fault));
  std::shared_ptr<TagHead> head = register_module("head", std::make_shared<TagHead>());
};

inline PlantedModel build(Fault planted, bool mended) {
  const auto model = std::make_shared<Tagger>(mended ? Fault::kNone : planted, row_axis_for(planted));
  return {model, [model, planted](const Batch& batch) -> Loss {
            const at::Tensor logits = model->forward(batch[0], batch[1], batch[3]);
            const at::Tensor tags = batch[2].unsqueeze(-1);
            const at::Tensor log_likelihood = model->fault == Fault::kForbiddenTag
                                                  ? logits.softmax(-1).gather(-1, tags).log()
                                                  : logits.log_softmax(-1).gather(-1, tags);
            const at::Tensor mask = model->mask_of(batch[0], batch[3]);
            const at::Tensor total = -(log_likelihood.squeeze(-1) * mask).sum();
            // The spike's divisor is fixed, because a mean over a few words is noisy enough to be a spike itself.
            if (planted == Fault::kZeroVector) return total / (kRows * kSteps);
            const auto count = mask.sum().item<int64_t>();
            return {total / count, count};
          }};
}

// A batch has words, sounds, tags and lengths.
inline Batch draw_batch(Fault planted, bool is_bad) {
  at::Tensor words = torch::randint(kStopWord, kNewWord, {kRows, kSteps}, at::kLong);
  at::Tensor sounds = torch::randn({kRows, kSteps, kSounds});
  at::Tensor tags = torch::randint(kPadding + 1, kTags, {kRows, kSteps}, at::kLong);
  at::Tensor lengths = torch::randint(kBadStep + 1, kSteps + 1, {kRows}, at::kLong);
  words.select(1, 0).clamp_min_(kStopWord + 1);
  lengths[1] = kSteps;
  // An emptied vector in the padding would spoil the gradients alone, which is another failure.
  if (planted == Fault::kDroppedWord) lengths.fill_(kSteps);

  const Fault fault = is_bad ? planted : Fault::kNone;
  if (fault == Fault::kUnknownWord) words[kBadRow][kBadStep] = kWords;
  if (fault == Fault::kForbiddenTag) tags[kBadRow][kBadStep] = kPadding;
  if (fault == Fault::kOnlyStopWords) words[kBadRow] = kStopWord;
  if (fault == Fault::kNanSound) sounds[kBadRow][kBadStep][1] = std::numeric_limits<float>::quiet_NaN();
  if (fault == Fault::kZeroVector) words[kBadRow][kBadStep] = kNewWord;
  if (fault == Fault::kNoFullSentence) lengths.clamp_max_(kSteps - 2);

  words.masked_fill_(torch::arange(kSteps) >= lengths.unsqueeze(1), kPadding);
  const auto laid_out = [&](const at::Tensor& x) { return x.transpose(0, row_axis_for(planted)).contiguous(); };
  return {laid_out(words), laid_out(sounds), laid_out(tags), lengths};
}

}  // namespace planted_lstm

inline std::vector<PlantedFailure> lstm_failures() {
  using enum planted_lstm::Fault;
  using enum FailureKind;
  const auto plant = [](std::string name, planted_lstm::Fault fault, at::ScalarType precision, FailureKind kind,
                        Cause cause, std::string operation, std::string module, std::optional<int64_t> steps = 1) {
    return PlantedFailure{.name = std::move(name),
                          .build = [fault](bool mended) { return planted_lstm::build(fault, mended); },
                          .batch = [fault](bool is_bad) { return planted_lstm::draw_batch(fault, is_bad); },
                          .precision = precision,
                          .kind = kind,
                          .cause = cause,
                          .operation = std::move(operation),
                          .module = std::move(module),
                          .steps = steps,
                          .row_axis = planted_lstm::row_axis_for(fault),
                          .needs_luck = fault == kDroppedWord};
  };
  return {
      plant("token_out_of_range", kUnknownWord, at::kFloat, kException, Cause::kException, "aten::embedding",
            "embedding"),
      plant("log_of_zero", kForbiddenTag, at::kFloat, kNonFiniteLoss, Cause::kModelFault, "aten::log", ""),
      plant("mean_of_empty_row", kOnlyStopWords, at::kBFloat16, kNonFiniteLoss, Cause::kModelFault, "aten::div",
            "pool"),
      plant("nan_in_input", kNanSound, at::kHalf, kNonFiniteLoss, Cause::kBadInput, "aten::matmul", "acoustic"),
      plant("emptied_by_dropout", kDroppedWord, at::kFloat, kNonFiniteLoss, Cause::kModelFault, "aten::rsqrt", "norm"),
      plant("gradient_spike", kZeroVector, at::kFloat, kSpike, Cause::kSpike, "DivBackward0", "norm"),
      plant("unpacked_too_short", kNoFullSentence, at::kFloat, kException, Cause::kException, "aten::cat", "",
            std::nullopt),
  };
}

}  // namespace ampguard::testing
