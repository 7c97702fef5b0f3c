#include "lib/examples/char_model.h"

#include <fstream>
#include <iterator>

namespace char_lstm {
namespace {

constexpr int64_t kBytes = 256;
constexpr int64_t kEmbedding = 32;
constexpr int64_t kPassage = 65;
constexpr int64_t kRows = 32;  // A batch has this many rows over all ranks.

ampguard::Batches batches_of(const torch::Tensor& passages, const ampguard::SamplerOptions& options) {
  return ampguard::Sampler(passages.size(0), options).batches([passages](const torch::Tensor& rows) {
    return ampguard::Batch{passages.index({rows})};
  });
}

}  // namespace

Model::Model(int64_t hidden)
    : embedding(register_module("embedding", torch::nn::Embedding(kBytes, kEmbedding))),
      lstm(register_module("lstm", torch::nn::LSTM(kEmbedding, hidden))),
      head(register_module("head", torch::nn::Linear(hidden, kBytes))) {}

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

Text::Text(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file && !std::filesystem::is_directory(path), "cannot read ", path);
  std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  const int64_t passages = std::ssize(bytes) / kPassage;
  TORCH_CHECK(passages >= 10, path, " has ", bytes.size(), " bytes, and training needs at least ", 10 * kPassage);
  const torch::Tensor all = torch::from_blob(bytes.data(), {passages, kPassage}, torch::kByte);
  const torch::Tensor held_out = torch::arange(passages) % 10 == 9;
  training_ = all.index({held_out.logical_not()});
  validation_ = all.index({held_out});
}

ampguard::Batches Text::training(const std::shared_ptr<ampguard::Ranks>& ranks) const {
  return batches_of(training_, {.batch_size = kRows, .ranks = ranks});
}

ampguard::Batches Text::validation(const std::shared_ptr<ampguard::Ranks>& ranks) const {
  return batches_of(validation_, {.batch_size = kRows, .shuffle = false, .ranks = ranks});
}

}  // namespace char_lstm
