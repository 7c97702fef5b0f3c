// How tensors are packed into the flat buffers that go to a collective.
//
// A buffer has a row for each rank if the tensors are sharded, and otherwise one row. A tensor is flattened, cut into
// as many equal shards as there are rows, and padded with zeros; its shards lie in the same columns of each row.
#pragma once

#include <functional>
#include <vector>

#include "ampguard/core/types.h"

namespace ampguard::internal {

inline int64_t shard_length(const at::Tensor& whole, int64_t rows) { return (whole.numel() + rows - 1) / rows; }

struct Bucket {
  struct Slot {
    size_t index;  // among the tensors that were given
    int64_t offset;
    int64_t length;

    at::Tensor columns_of(const at::Tensor& buffer) const { return buffer.narrow(-1, offset, length); }
  };

  at::ScalarType type;
  std::vector<Slot> slots = {};
  int64_t width = 0;
};

// From the last tensor to the first, which is about the order in which backward reaches them. Undefined tensors are
// passed over. A bucket is full once it has `bytes`. With `widen`, narrow tensors go into fp32 buckets.
std::vector<Bucket> make_buckets(const Tensors& tensors, int64_t rows, int64_t bytes, bool widen);

// Calls `use` with matching views of `columns` and of `flat`, which together cover `flat` and none of the padding.
void for_matching_views(const at::Tensor& columns, const at::Tensor& flat,
                        const std::function<void(const at::Tensor& of_columns, const at::Tensor& of_flat)>& use);

}  // namespace ampguard::internal
