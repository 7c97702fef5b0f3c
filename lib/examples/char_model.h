// This header has a character-level LSTM, and cuts a text into batches for it.
#pragma once

#include <ampguard/ampguard.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/rnn.h>

#include <filesystem>
#include <memory>

namespace char_lstm {

// Characters are bytes, so any file in any encoding will do.
struct Model : torch::nn::Module {
  explicit Model(int64_t hidden);

  torch::Tensor states_after(const torch::Tensor& bytes);
  // A batch is one tensor of bytes, [rows, length + 1]. Each byte but the first is to be predicted.
  ampguard::Loss loss(const ampguard::Batch& batch);

  torch::nn::Embedding embedding;
  torch::nn::LSTM lstm;
  torch::nn::Linear head;
};

class Text {
 public:
  // Every tenth passage is kept for validation. Throws if the file cannot be read or is too short.
  explicit Text(const std::filesystem::path& path);

  // Each function returns this rank's share. The training batches come in a new order each epoch.
  ampguard::Batches training(const std::shared_ptr<ampguard::Ranks>& ranks = nullptr) const;
  ampguard::Batches validation(const std::shared_ptr<ampguard::Ranks>& ranks = nullptr) const;

 private:
  torch::Tensor training_;
  torch::Tensor validation_;
};

}  // namespace char_lstm
