#include "kernels/tables.h"

#include <limits>
#include <stdexcept>
#include <string>

namespace ampguard::kernels {
namespace {

template <class Sized>
std::vector<Chunk> chunks_of(std::span<const Sized> tensors) {
  const auto chunks_in = [](const Sized& tensor) { return (tensor.size + kChunkSize - 1) / kChunkSize; };
  int64_t total = 0;
  for (const Sized& tensor : tensors) total += chunks_in(tensor);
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

}  // namespace

std::vector<Chunk> make_chunks(std::span<const TensorSlot> tensors) { return chunks_of(tensors); }
std::vector<Chunk> make_chunks(std::span<const UnscaleSlot> slots) { return chunks_of(slots); }
std::vector<Chunk> make_chunks(std::span<const ApplyOp> ops) { return chunks_of(ops); }
std::vector<Chunk> make_chunks(std::span<const Reduction> reductions) { return chunks_of(reductions); }

}  // namespace ampguard::kernels
