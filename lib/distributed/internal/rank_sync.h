// Makes ranks equal, and notices when they are not. Each is collective.
#pragma once

#include "ampguard/core/types.h"
#include "ampguard/distributed/internal/control_plane.h"
#include "ampguard/distributed/ranks.h"

namespace ampguard::internal {

// `mine` has a line for each fact, such that "rank 1 has <line>" reads well. Throws RankError on every rank, naming the
// first line in which one differs from rank 0.
void check_agreement(ControlPlane& control_plane, const std::string& mine);

// Waits for the device. Throws RankError on every rank, naming a weight that differs.
void check_same_weights(ControlPlane& control_plane, const NamedTensors& weights, at::Device device);

// A host that waits for a GPU does not keep MPI moving. So if it may come to wait for a collective that only its stream
// has waited for, it first makes sure that no rank needs a message from it to get that far.
void before_waiting_for_device(Ranks& ranks);

void copy_from_first_rank(Ranks& ranks, const Tensors& tensors);

}  // namespace ampguard::internal
