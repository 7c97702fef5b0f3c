#include "ampguard/distributed/internal/buckets.h"

#include <map>

#include "ampguard/core/internal/precision.h"

namespace ampguard::internal {

std::vector<Bucket> make_buckets(const Tensors& tensors, int64_t rows, int64_t bytes, bool widen) {
  // Slots are aligned so that the kernels can use their widest loads on each.
  constexpr int64_t kAlignment = 8;
  std::vector<Bucket> buckets;
  std::map<at::ScalarType, size_t> open;
  for (size_t index = tensors.size(); index-- > 0;) {
    if (!tensors[index].defined()) continue;
    const at::ScalarType type = widen ? wide_type(tensors[index].scalar_type()) : tensors[index].scalar_type();
    if (open.try_emplace(type, buckets.size()).second) buckets.push_back({.type = type});
    Bucket& bucket = buckets[open[type]];
    const int64_t length = shard_length(tensors[index], rows);
    bucket.slots.push_back({.index = index, .offset = bucket.width, .length = length});
    bucket.width += (length + kAlignment - 1) / kAlignment * kAlignment;
    if (rows * bucket.width * static_cast<int64_t>(c10::elementSize(type)) >= bytes) open.erase(type);
  }
  return buckets;
}

}  // namespace ampguard::internal
