// This header has a character-level LSTM, whose characters are the bytes of a Text.
#pragma once

#include <ampguard/ampguard.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/rnn.h>

#include "lib/examples/text.h"

namespace char_lstm {

struct Model : torch::nn::Module {
  explicit Model(int64_t hidden);

  torch::Tensor states_after(const torch::Tensor& bytes);
  ampguard::Loss loss(const ampguard::Batch& batch);

  torch::nn::Embedding embedding;
  torch::nn::LSTM lstm;
  torch::nn::Linear head;
};

}  // namespace char_lstm
