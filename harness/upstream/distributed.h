// These functions treat gradients and shards on several ranks as the Python libraries do. Each waits for every rank.
#pragma once

#include "harness/run.h"

namespace ampguard::upstream {

// DistributedDataParallel averages the gradients in this way at the end of a backward pass.
void average_gradients(const harness::Run& run, const Tensors& parameters);

// The result is this rank's part of `whole`, as a parameter of its own.
at::Tensor own_shard(const Ranks& ranks, const at::Tensor& whole);

// The result is every rank's `shard`, one after another. The shards have to be of one size.
at::Tensor gather_shards(const harness::Run& run, const at::Tensor& shard);

}  // namespace ampguard::upstream
