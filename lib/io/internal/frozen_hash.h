// A checkpoint may hold a frozen weight's hashes in place of its values. These functions make and compare them.
#pragma once

#include <memory>
#include <vector>

#include "ampguard/core/types.h"
#include "ampguard/distributed/gathered.h"

namespace ampguard::internal {

// The hashes stand under the weight's key followed by this.
inline constexpr const char* kFrozenHash = "/frozen_hash";

// The hash covers the type, the sizes and the bits in row-major order, and so depends on neither device nor strides. It
// is part of the saved format.
int64_t frozen_hash(const at::Tensor& weight);
// The first hash is the weight's own. The others are those of its roundings to fp16 and bf16, by which a program in
// another precision recognizes it.
std::vector<int64_t> frozen_hashes(const at::Tensor& weight);

enum class HashMatch { kNone, kOtherPrecision, kExact };
HashMatch match_frozen_hashes(const at::Tensor& weight, const at::Tensor& saved);

// WholeWeights lets its owner read one weight after another, while at most two wrapped modules are gathered. If modules
// are wrapped, every rank has to ask for the same weights in the same order.
class WholeWeights {
 public:
  // The weight can be read until the next call.
  at::Tensor of(const at::Tensor& weight);

 private:
  std::unique_ptr<Gathered> gathered_;
};

}  // namespace ampguard::internal
