// This is BERT with a head that classifies texts. Its names are those of BertForSequenceClassification in transformers.
#pragma once

#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <filesystem>

namespace bert {

struct Config {
  // Reads a model's config.json. Throws unless the file describes a BERT of this kind.
  explicit Config(const std::filesystem::path& file);

  int64_t vocabulary, positions, token_types, width, inner_width, layers, heads;
  double eps, dropout, attention_dropout, head_dropout;
};

class Classifier : public torch::nn::Module {
 public:
  Classifier(const Config& config, int64_t classes);

  // Computes logits from tokens and a mask of ones and zeros, both of which have a row for each text.
  torch::Tensor forward(const torch::Tensor& tokens, const torch::Tensor& mask);
  void reset_head();

 private:
  struct Layer {
    torch::nn::Linear query, key, value, attention_out;
    torch::nn::LayerNorm attention_norm;
    torch::nn::Linear up, down;
    torch::nn::LayerNorm norm;
  };

  // Registers `module` under a name with dots.
  template <class Holder>
  Holder add(const std::string& name, Holder module);
  torch::Tensor run_layer(Layer& layer, const torch::Tensor& states, const torch::Tensor& padding);

  Config config_;
  torch::nn::Embedding words_ = nullptr;
  torch::nn::Embedding positions_ = nullptr;
  torch::nn::Embedding token_types_ = nullptr;
  torch::nn::LayerNorm embedding_norm_ = nullptr;
  std::vector<Layer> layers_;
  torch::nn::Linear pooler_ = nullptr;
  torch::nn::Linear head_ = nullptr;
};

}  // namespace bert
