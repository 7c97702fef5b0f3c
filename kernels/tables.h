// Builds the tables of a Step, an Unscale, a Apply or a Reduce on the host.
#pragma once

#include <span>
#include <vector>

#include "kernels/apply.h"
#include "kernels/reduce.h"
#include "kernels/step.h"
#include "kernels/unscale.h"

namespace ampguard::kernels {

// Depends on the tensors' sizes alone, so it outlives gradients that move or go missing.
// Throws std::length_error past 2^31 - 1 chunks, which is CUDA's largest grid.
std::vector<Chunk> make_chunks(std::span<const TensorSlot> tensors);
std::vector<Chunk> make_chunks(std::span<const UnscaleSlot> slots);
std::vector<Chunk> make_chunks(std::span<const ApplyOp> ops);
std::vector<Chunk> make_chunks(std::span<const Reduction> reductions);

}  // namespace ampguard::kernels
