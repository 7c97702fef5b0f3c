// Collectives that make the ranks equal, or that check that they are.
#pragma once

#include "ampguard/core/types.h"
#include "ampguard/distributed/internal/control_plane.h"
#include "ampguard/distributed/ranks.h"

namespace ampguard::internal {

// `mine` has a line for each fact, such that "rank 1 has <line>" reads well. If a rank's text differs from rank 0's,
// every rank throws a RankError that names the first such line.
void check_agreement(ControlPlane& control_plane, const std::string& mine);

// If a weight differs, every rank throws a RankError that names it. The check waits for the device.
void check_same_weights(ControlPlane& control_plane, const NamedTensors& weights, at::Device device);

// A host that waits for a GPU does not keep MPI moving. So after Pending::wait_on_stream(), and before the host may
// wait for the device, this barrier makes sure that no rank still needs a message from it to reach that collective.
void before_waiting_for_device(Ranks& ranks);

void copy_from_first_rank(Ranks& ranks, const Tensors& tensors);

}  // namespace ampguard::internal
