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

}  // namespace ampguard::kernels
