// What the Python libraries do with gradients and shards on several ranks. Each call waits for every rank.
#pragma once

#include "harness/run.h"

namespace ampguard::upstream {

// As DistributedDataParallel does at the end of a backward pass.
void average_gradients(const harness::Run& run, const Tensors& parameters);

// This rank's part of `whole`, as a parameter of its own.
at::Tensor own_shard(const Ranks& ranks, const at::Tensor& whole);

// Every rank's `shard`, one after another. They have to be of one size.
at::Tensor gather_shards(const harness::Run& run, const at::Tensor& shard);

}  // namespace ampguard::upstream
