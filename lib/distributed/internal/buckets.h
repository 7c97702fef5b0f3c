// A bucket describes how tensors are laid out in one flat buffer that goes to a collective.
//
// A buffer has a row for each rank if the tensors are sharded, and otherwise one row. A tensor is flattened, cut into
// as many equal shards as there are rows, and padded with zeros; its shards lie in the same columns of each row.
#pragma once

#include <vector>

#include "ampguard/core/types.h"

namespace ampguard::internal {

inline int64_t shard_length(const at::Tensor& whole, int64_t rows) { return (whole.numel() + rows - 1) / rows; }

struct Bucket {
  struct Slot {
    size_t index;  // This is the tensor's position in the list that make_buckets() was given.
    int64_t offset;
    int64_t length;

    at::Tensor columns_of(const at::Tensor& buffer) const { return buffer.narrow(-1, offset, length); }
  };

  at::ScalarType type;
  std::vector<Slot> slots = {};
  int64_t width = 0;
};

// Buckets are filled from the last tensor to the first, which is about the order in which backward reaches them. A
// bucket is full once it has `bytes`. Undefined tensors are left out. With `widen`, narrow ones go into fp32 buckets.
std::vector<Bucket> make_buckets(const Tensors& tensors, int64_t rows, int64_t bytes, bool widen);

}  // namespace ampguard::internal
