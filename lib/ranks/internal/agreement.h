// Makes ranks equal, and notices when they are not. Each is collective.
#pragma once

#include "ampguard/base/internal/host_copy.h"
#include "ampguard/base/types.h"
#include "ampguard/ranks/internal/meetings.h"
#include "ampguard/ranks/ranks.h"

namespace ampguard::internal {

// `mine` has a line for each fact, such that "rank 1 has <line>" reads well. Throws RankError on every rank, naming the
// first line in which one differs from rank 0.
void check_agreement(Meetings& meetings, const std::string& mine);

// Checksums of weights as they are when this is made, which is not collective and does not wait.
class WeightCheck {
 public:
  WeightCheck(const NamedTensors& weights, at::Device device);

  // Of them all, as an int64 scalar on the device.
  at::Tensor total() const;
  // Waits for the device unless something else has. Throws RankError on every rank, naming a weight that differs.
  void compare(Meetings& meetings) const;

 private:
  std::vector<std::string> names_;
  at::Tensor checksums_;
  HostCopy on_host_;
};

// A host that waits for a GPU does not keep MPI moving. So if it may come to wait for a collective that only its stream
// has waited for, it first makes sure that no rank needs a message from it to get that far.
void before_waiting_for_device(Ranks& ranks);

void copy_from_first_rank(Ranks& ranks, const Tensors& tensors);

}  // namespace ampguard::internal
