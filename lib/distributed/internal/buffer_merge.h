// BufferMerge makes the buffers that any rank has changed equal on all ranks, each by its rule. It leaves a buffer
// alone if that is sparse or complex, or if it has no rule and its size differs between ranks, as a cache's does.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "ampguard/core/internal/device_access.h"
#include "ampguard/distributed/internal/buffer_rule_table.h"
#include "ampguard/distributed/ranks.h"

namespace ampguard::internal {

class BufferMerge {
 public:
  // The constructor queues a comparison of the buffers with their values `before`. Both collectives below wait for it.
  BufferMerge(Ranks& ranks, const BufferRuleTable& rules, Tensors before);

  // This collective throws what run() would, so that the error can come before a step has changed anything.
  void refuse_differences(const std::vector<double>& weights) const { make_plan(weights); }
  // This collective queues the merge, and does not wait for it. `weights` has an element for each rank, and a rank with
  // a weight of 0 counts only for what it has written.
  void run(const std::vector<double>& weights) const;

 private:
  using Buffers = std::vector<BufferInfo>;
  // Buffers of one Kind are merged together.
  struct Kind {
    BufferRule rule;
    at::ScalarType type;    // This type holds every rank's values, since a forward pass may change a buffer's type.
    std::set<int> counted;  // These ranks have a weight, or have changed a buffer whose copies are gathered.
    auto operator<=>(const Kind&) const = default;
  };
  // A Plan lists the buffers to merge, and is the same on all ranks.
  using Plan = std::map<Kind, Buffers>;

  at::Tensor look_for_changes() const;
  // make_plan() throws on every rank if a buffer's copies cannot be merged.
  Plan make_plan(const std::vector<double>& weights) const;
  void merge_by_gathering(const Buffers& alike, const Kind& kind) const;
  void merge_by_summing(const Plan& plan, bool floating, const std::vector<double>& weights) const;

  Ranks& ranks_;
  Tensors before_;
  Buffers buffers_;
  HostCopy changes_;
};

}  // namespace ampguard::internal
