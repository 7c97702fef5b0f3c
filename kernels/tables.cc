#include "kernels/tables.h"

#include <limits>
#include <stdexcept>
#include <string>

namespace ampguard::kernels {
namespace {

int64_t chunks_in(const TensorSlot& tensor) { return (tensor.size + kChunkSize - 1) / kChunkSize; }

}  // namespace

std::vector<Chunk> make_chunks(std::span<const TensorSlot> tensors) {
  int64_t total = 0;
  for (const TensorSlot& tensor : tensors) total += chunks_in(tensor);
  if (total > std::numeric_limits<int32_t>::max()) {
    throw std::length_error("ampguard: the parameters make " + std::to_string(total) +
                            " chunks, and one optimizer takes at most 2^31 - 1");
  }
  std::vector<Chunk> chunks;
  chunks.reserve(total);
  for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    for (int32_t index = 0; index < chunks_in(tensors[tensor]); ++index) {
      chunks.push_back({.tensor = static_cast<int32_t>(tensor), .index = index});
    }
  }
  return chunks;
}

GroupRule make_group_rule(const Hyperparameters& options) {
  const bool sgd = options.rule == Rule::kSgd;
  const bool decoupled = options.rule == Rule::kAdamW;
  // Differences are taken in double: 1 - 0.999f is off by one part in 80,000.
  return {
      .lr = options.lr,
      .beta1 = options.beta1,
      .beta2 = options.beta2,
      .rule = options.rule,
      .nesterov = options.nesterov ? 1 : 0,
      .sign = options.maximize ? -1.0F : 1.0F,
      .weight_decay = static_cast<float>(decoupled ? 0 : options.weight_decay),
      .weight_keep = static_cast<float>(decoupled ? 1 - (options.lr * options.weight_decay) : 1),
      .first_keep = static_cast<float>(sgd ? options.momentum : options.beta1),
      .first_take = static_cast<float>(1 - (sgd ? options.dampening : options.beta1)),
      .second_keep = static_cast<float>(options.beta2),
      .second_take = static_cast<float>(1 - options.beta2),
      .eps = static_cast<float>(options.eps),
  };
}

}  // namespace ampguard::kernels
