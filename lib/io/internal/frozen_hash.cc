#include "ampguard/io/internal/frozen_hash.h"

#include <torch/nn/module.h>

#include <algorithm>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/multi_tensor.h"
#include "ampguard/core/internal/precision.h"

namespace ampguard::internal {

int64_t frozen_hash(const at::Tensor& weight) {
  MultiTensorReduce multi_reduce(weight.device());
  multi_reduce.hash(weight.detach().to_dense().contiguous());
  std::vector<int64_t> words = weight.sizes().vec();
  words.push_back(multi_reduce.launch().item<int64_t>());
  const std::string_view type = c10::toString(weight.scalar_type());
  return static_cast<int64_t>(crc64(crc64(0, type.data(), type.size()), words.data(), words.size() * sizeof(int64_t)));
}

std::vector<int64_t> frozen_hashes(const at::Tensor& weight) {
  std::vector<int64_t> hashes = {frozen_hash(weight)};
  const at::ScalarType type = weight.scalar_type();
  if (type != at::kFloat && !is_narrow(type)) return hashes;
  for (const at::ScalarType narrow : {at::kHalf, at::kBFloat16}) {
    if (narrow != type) hashes.push_back(frozen_hash(weight.detach().to(narrow)));
  }
  return hashes;
}

HashMatch match_frozen_hashes(const at::Tensor& weight, const at::Tensor& saved) {
  if (saved.scalar_type() != at::kLong || saved.dim() != 1 || saved.numel() == 0) return HashMatch::kNone;
  const auto first = saved[0].item<int64_t>();
  if (frozen_hash(weight) == first) return HashMatch::kExact;
  const std::vector<int64_t> own = frozen_hashes(weight);
  const bool one_is_rounded = std::ranges::count(own, first) > 0 || saved.eq(own.front()).any().item<bool>();
  return one_is_rounded ? HashMatch::kOtherPrecision : HashMatch::kNone;
}

at::Tensor WholeWeights::of(const at::Tensor& weight) {
  // A guard on the weight's own module would gather all of its submodules too, which may be the whole model.
  torch::nn::Module only_this;
  only_this.register_parameter("weight", weight, weight.requires_grad());
  // The new guard is made before the old one ends, so that the weights of one wrapped module take a single gather.
  gathered_ = std::make_unique<Gathered>(only_this);
  return weight;
}

}  // namespace ampguard::internal
