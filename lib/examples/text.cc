#include "lib/examples/text.h"

#include <c10/util/hash.h>
#include <torch/types.h>

#include <fstream>
#include <iterator>

namespace examples {
namespace {

constexpr int64_t kPassage = Text::kContext + 1;

ampguard::Batches batches_of(const torch::Tensor& passages, const ampguard::SamplerOptions& options) {
  return ampguard::Sampler(passages.size(0), options).batches([passages](const torch::Tensor& rows) {
    return ampguard::Batch{passages.index({rows})};
  });
}

}  // namespace

Text::Text(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file && !std::filesystem::is_directory(path), "cannot read ", path);
  std::string bytes(std::istreambuf_iterator<char>(file), {});
  const int64_t passages = std::ssize(bytes) / kPassage;
  TORCH_CHECK(passages >= 10, path, " has ", bytes.size(), " bytes, and training needs at least ", 10 * kPassage);
  const torch::Tensor all = torch::from_blob(bytes.data(), {passages, kPassage}, torch::kByte);
  const torch::Tensor held_out = torch::arange(passages) % 10 == 9;
  training_ = all.index({held_out.logical_not()});
  validation_ = all.index({held_out});
  std::string sha1 = c10::sha1(bytes).str();
  sha1_ = torch::from_blob(sha1.data(), {std::ssize(sha1)}, torch::kByte).clone();
}

ampguard::Batches Text::training(const std::shared_ptr<ampguard::Ranks>& ranks, int64_t rows, uint64_t seed) const {
  return batches_of(training_, {.batch_size = rows, .seed = seed, .ranks = ranks});
}

ampguard::Batches Text::validation(const std::shared_ptr<ampguard::Ranks>& ranks) const {
  return batches_of(validation_, {.batch_size = kRows, .shuffle = false, .ranks = ranks});
}

ampguard::NamedTensors Text::state_dict() const { return {{"sha1", sha1_}}; }

void Text::load_state_dict(const ampguard::NamedTensors& state) {
  TORCH_CHECK(state["sha1"].equal(sha1_), "the saved run was trained on another text");
}

}  // namespace examples
