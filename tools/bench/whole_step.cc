// Usage: whole_step lstm|transformer fp32|bf16 FOLDER
// This is ampguard's side of whole_step.py, which writes FOLDER. For each number on standard input it takes that many
// steps, and prints their seconds and the last loss.
#include <torch/torch.h>

#include <chrono>
#include <iomanip>
#include <iostream>

#include "ampguard/ampguard.h"

namespace {

namespace nn = torch::nn;

constexpr int64_t kVocabulary = 64;

struct Model : nn::Module {
  virtual at::Tensor forward(const at::Tensor& tokens) = 0;
};

struct Lstm final : Model {
  at::Tensor forward(const at::Tensor& tokens) override { return head(std::get<0>(lstm(embedding(tokens)))); }

  nn::Embedding embedding = register_module("embedding", nn::Embedding(kVocabulary, 32));
  nn::LSTM lstm = register_module("lstm", nn::LSTM(nn::LSTMOptions(32, 64).num_layers(2).batch_first(true)));
  nn::Linear head = register_module("head", nn::Linear(64, kVocabulary));
};

constexpr int64_t kWidth = 128;
constexpr int64_t kHeads = 4;

struct Block : nn::Module {
  at::Tensor forward(at::Tensor x) {
    const auto parts = mix(first_norm(x)).unflatten(-1, {3, kHeads, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const at::Tensor attended =
        at::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0, /*is_causal=*/true);
    x = x + merge(attended.transpose(1, 2).flatten(2));
    return x + down(at::gelu(up(second_norm(x))));
  }

  nn::LayerNorm first_norm = register_module("first_norm", nn::LayerNorm(nn::LayerNormOptions({kWidth})));
  nn::Linear mix = register_module("mix", nn::Linear(kWidth, 3 * kWidth));
  nn::Linear merge = register_module("merge", nn::Linear(kWidth, kWidth));
  nn::LayerNorm second_norm = register_module("second_norm", nn::LayerNorm(nn::LayerNormOptions({kWidth})));
  nn::Linear up = register_module("up", nn::Linear(kWidth, 4 * kWidth));
  nn::Linear down = register_module("down", nn::Linear(4 * kWidth, kWidth));
};

struct Transformer final : Model {
  at::Tensor forward(const at::Tensor& tokens) override { return head(blocks->forward(embedding(tokens))); }

  nn::Embedding embedding = register_module("embedding", nn::Embedding(kVocabulary, kWidth));
  nn::Sequential blocks = register_module("blocks", nn::Sequential(Block(), Block(), Block(), Block()));
  nn::Linear head = register_module("head", nn::Linear(kWidth, kVocabulary));
};

void serve(Model& model, at::ScalarType precision, const std::filesystem::path& folder) {
  ampguard::load_weights(model, ampguard::read_safetensors(folder / "weights.safetensors"));
  const ampguard::NamedTensors data = ampguard::read_safetensors(folder / "batches.safetensors");
  const ampguard::Tensors tokens = data["tokens"].unbind();
  const ampguard::Tensors targets = data["targets"].unbind();
  ampguard::AdamW optimizer(model.named_parameters(), {.max_grad_norm = 1});
  const auto loss = [&](const ampguard::Batch& batch) {
    return at::cross_entropy_loss(model.forward(batch[0]).flatten(0, 1), batch[1].flatten());
  };
  ampguard::Trainer trainer(model, optimizer, loss, {.precision = precision});

  size_t next = 0;
  for (int steps = 0; std::cin >> steps;) {
    double last_loss = NAN;
    const auto start = std::chrono::steady_clock::now();
    for (int step = 0; step < steps; ++step, next = (next + 1) % tokens.size())
      last_loss = trainer.train_batch({tokens[next], targets[next]}).loss.value_or(NAN);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    std::cout << std::setprecision(9) << taken.count() << ' ' << last_loss << '\n' << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  TORCH_CHECK(words.size() == 3 && (words[0] == "lstm" || words[0] == "transformer") &&
                  (words[1] == "fp32" || words[1] == "bf16"),
              "usage: whole_step lstm|transformer fp32|bf16 FOLDER; run it through whole_step.py");
  const auto model =
      words[0] == "lstm" ? std::shared_ptr<Model>(std::make_shared<Lstm>()) : std::make_shared<Transformer>();
  serve(*model, words[1] == "fp32" ? at::kFloat : at::kBFloat16, words[2]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "whole_step: " << c10::GetExceptionString(error) << '\n';
  return 2;
}
