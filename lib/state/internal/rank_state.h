// The part of a checkpoint that differs from rank to rank: random numbers, local buffers, and what an open window has
// left there.
//
// A file from several ranks is the file that rank 0 would have written alone, with whole tensors throughout, plus
// that part of each other rank under "rank/<number>/". So any number of ranks can read it.
#pragma once

#include <string>
#include <vector>

#include "ampguard/base/types.h"
#include "ampguard/ranks/internal/meetings.h"

namespace ampguard::internal {

// Collective: adds the other ranks' parts to rank 0's `state`. `buffers` are the keys of the model's buffers.
void add_other_ranks(NamedTensors& state, const std::vector<std::string>& buffers, Meetings& meetings);

int ranks_that_saved(const NamedTensors& file);

// What a file holds for one of `size` ranks, as if that rank had written it alone. Rank r inherits the open window of
// each saved rank s with s % size == r, and a new rank starts from the random state of rank r % the number saved.
NamedTensors state_for_rank(const NamedTensors& file, const std::vector<std::string>& buffers, int rank, int size);

}  // namespace ampguard::internal
