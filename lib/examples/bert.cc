#include "lib/examples/bert.h"

#include <fstream>
#include <nlohmann/json.hpp>

namespace bert {

namespace nn = torch::nn;

Config::Config(const std::filesystem::path& file) {
  std::ifstream text(file);
  TORCH_CHECK(text, "cannot read ", file.string());
  const nlohmann::json json = nlohmann::json::parse(text);
  TORCH_CHECK(json.value("model_type", "") == "bert" && json.value("hidden_act", "") == "gelu" &&
                  json.value("position_embedding_type", "absolute") == "absolute" && json.value("pad_token_id", 0) == 0,
              file.string(), " is not that of a BERT with GELU, absolute positions and token 0 for padding");
  vocabulary = json.at("vocab_size");
  positions = json.at("max_position_embeddings");
  token_types = json.at("type_vocab_size");
  width = json.at("hidden_size");
  inner_width = json.at("intermediate_size");
  layers = json.at("num_hidden_layers");
  heads = json.at("num_attention_heads");
  eps = json.at("layer_norm_eps");
  dropout = json.at("hidden_dropout_prob");
  attention_dropout = json.at("attention_probs_dropout_prob");
  const nlohmann::json classifier_dropout = json.value("classifier_dropout", nlohmann::json());
  head_dropout = classifier_dropout.is_null() ? dropout : classifier_dropout.get<double>();
}

template <class Holder>
Holder Classifier::add(const std::string& name, Holder module) {
  nn::Module* parent = this;
  size_t start = 0;
  for (size_t dot = 0; (dot = name.find('.', start)) != std::string::npos; start = dot + 1) {
    const std::string part = name.substr(start, dot - start);
    if (!parent->named_children().contains(part)) parent->register_module(part, std::make_shared<nn::Module>(part));
    parent = parent->named_children()[part].get();
  }
  return parent->register_module(name.substr(start), module);
}

Classifier::Classifier(const Config& config, int64_t classes) : config_(config) {
  const int64_t width = config.width;
  const auto norm = [&] { return nn::LayerNorm(nn::LayerNormOptions({width}).eps(config.eps)); };
  words_ = add("bert.embeddings.word_embeddings",
               nn::Embedding(nn::EmbeddingOptions(config.vocabulary, width).padding_idx(0)));
  positions_ = add("bert.embeddings.position_embeddings", nn::Embedding(config.positions, width));
  token_types_ = add("bert.embeddings.token_type_embeddings", nn::Embedding(config.token_types, width));
  embedding_norm_ = add("bert.embeddings.LayerNorm", norm());
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const std::string in = c10::str("bert.encoder.layer.", layer, ".");
    layers_.push_back({.query = add(in + "attention.self.query", nn::Linear(width, width)),
                       .key = add(in + "attention.self.key", nn::Linear(width, width)),
                       .value = add(in + "attention.self.value", nn::Linear(width, width)),
                       .attention_out = add(in + "attention.output.dense", nn::Linear(width, width)),
                       .attention_norm = add(in + "attention.output.LayerNorm", norm()),
                       .up = add(in + "intermediate.dense", nn::Linear(width, config.inner_width)),
                       .down = add(in + "output.dense", nn::Linear(config.inner_width, width)),
                       .norm = add(in + "output.LayerNorm", norm())});
  }
  pooler_ = add("bert.pooler.dense", nn::Linear(width, width));
  head_ = add("classifier", nn::Linear(width, classes));
}

void Classifier::reset_head() {
  const torch::NoGradGuard no_grad;
  head_->weight.normal_(0, 0.02);
  head_->bias.zero_();
}

torch::Tensor Classifier::run_layer(Layer& layer, const torch::Tensor& states, const torch::Tensor& padding) {
  const auto by_head = [&](nn::Linear& projection) {
    return projection(states).unflatten(2, {config_.heads, -1}).transpose(1, 2);
  };
  const auto drop = [&](const torch::Tensor& values) { return torch::dropout(values, config_.dropout, is_training()); };
  const torch::Tensor query = by_head(layer.query);
  const torch::Tensor scores = query.matmul(by_head(layer.key).transpose(2, 3)) / std::sqrt(query.size(3));
  const torch::Tensor attention =
      torch::dropout(scores.masked_fill(padding, -INFINITY).softmax(3), config_.attention_dropout, is_training());
  const torch::Tensor mixed = attention.matmul(by_head(layer.value)).transpose(1, 2).flatten(2);
  const torch::Tensor attended = layer.attention_norm(drop(layer.attention_out(mixed)) + states);
  return layer.norm(drop(layer.down(torch::gelu(layer.up(attended)))) + attended);
}

torch::Tensor Classifier::forward(const torch::Tensor& tokens, const torch::Tensor& mask) {
  TORCH_CHECK(tokens.size(1) <= config_.positions, "the texts have ", tokens.size(1), " tokens, and the model takes ",
              config_.positions);
  const torch::Tensor embedded =
      words_(tokens) + token_types_->weight[0] + positions_->weight.narrow(0, 0, tokens.size(1));
  torch::Tensor states = torch::dropout(embedding_norm_(embedded), config_.dropout, is_training());
  const torch::Tensor padding = mask.eq(0).unsqueeze(1).unsqueeze(1);
  for (Layer& layer : layers_) states = run_layer(layer, states, padding);
  return head_(torch::dropout(pooler_(states.select(1, 0)).tanh(), config_.head_dropout, is_training()));
}

}  // namespace bert
