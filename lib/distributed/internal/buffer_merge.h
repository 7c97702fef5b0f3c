// Makes the buffers that any rank has changed the same on all ranks again, each by its rule. A buffer that is sparse or
// complex, or that has no rule and whose size differs between ranks as a cache's does, is left alone.
#pragma once

#include <map>
#include <vector>

#include <set>
#include "ampguard/core/internal/device_access.h"
#include "ampguard/distributed/internal/buffer_rule_table.h"
#include "ampguard/distributed/ranks.h"

namespace ampguard::internal {

class BufferMerge {
 public:
  // Queues a look at which buffers are no longer as they were `before`.
  BufferMerge(Ranks& ranks, const BufferRuleTable& rules, Tensors before);

  // Collective, and for before a step: waits for that look, and throws what run() would.
  void refuse_differences(const std::vector<double>& weights) const;
  // Collective. `weights` has one for each rank, and a rank with no weight counts only for what it has written. It
  // waits for that look unless something else has, and not for the merge.
  void run(const std::vector<double>& weights) const;

 private:
  using RuledBuffers = std::vector<BufferInfo>;
  // The same on all ranks.
  struct Plan {
    struct Kind {
      BufferRule rule;
      at::ScalarType type;  // It holds every rank's values, because a forward pass may have changed a buffer's on some.
      std::set<int> counted;  // These ranks have a weight, or have changed a buffer whose copies are gathered.
      auto operator<=>(const Kind&) const = default;
    };
    std::map<Kind, RuledBuffers> to_merge;
    RuledBuffers to_refuse;
  };

  at::Tensor look_for_changes() const;
  Plan make_plan(const std::vector<double>& weights) const;
  void merge_by_gathering(const RuledBuffers& alike, at::ScalarType type, const std::set<int>& counted) const;
  void merge_by_summing(const Plan& plan, bool floating, const std::vector<double>& weights) const;

  Ranks& ranks_;
  Tensors before_;
  RuledBuffers buffers_;
  HostCopy changes_;
};

}  // namespace ampguard::internal
