#include "lib/examples/char_model.h"

namespace char_lstm {
namespace {

constexpr int64_t kEmbedding = 32;

}  // namespace

Model::Model(int64_t hidden)
    : embedding(register_module("embedding", torch::nn::Embedding(examples::Text::kBytes, kEmbedding))),
      lstm(register_module("lstm", torch::nn::LSTM(kEmbedding, hidden))),
      head(register_module("head", torch::nn::Linear(hidden, examples::Text::kBytes))) {}

torch::Tensor Model::states_after(const torch::Tensor& bytes) {
  const ampguard::Gathered weights(*lstm);
  return std::get<0>(lstm(embedding(bytes)));
}

ampguard::Loss Model::loss(const ampguard::Batch& batch) {
  const torch::Tensor bytes = batch[0].to(head->weight.device(), torch::kLong).t();
  const torch::Tensor scores = head(states_after(bytes.slice(0, 0, -1)));
  const torch::Tensor next = bytes.slice(0, 1).flatten();
  return {torch::nll_loss(scores.flatten(0, 1).log_softmax(1), next), next.numel()};
}

}  // namespace char_lstm
