// The host builds the table of chunks for a Step, an Unscale, an Apply or a Reduce with these functions.
#pragma once

#include <span>
#include <vector>

#include "kernels/apply.h"
#include "kernels/reduce.h"
#include "kernels/step.h"
#include "kernels/unscale.h"

namespace ampguard::kernels {

// The table depends only on the tensors' sizes, so it stays valid when gradients move or go missing. Each function
// throws std::length_error past 2^31 - 1 chunks, which is CUDA's largest grid.
std::vector<Chunk> make_chunks(std::span<const TensorSlot> tensors);
std::vector<Chunk> make_chunks(std::span<const UnscaleSlot> slots);
std::vector<Chunk> make_chunks(std::span<const ApplyOp> ops);
std::vector<Chunk> make_chunks(std::span<const Reduction> reductions);

}  // namespace ampguard::kernels
