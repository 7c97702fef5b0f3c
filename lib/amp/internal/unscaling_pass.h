// unscale_this_pass() hides the loss scale of one backward pass from the program. Hooks on leaves get unscaled
// gradients. The pass's gradients are kept away from the leaves, and are unscaled and added to them as it ends, so a
// pass that throws has changed no leaf.
//
//   node_of(scaled_loss).before([=] { unscale_this_pass(graph_behind({scaled_loss}), {.unscaler = u, .scale = s}); });
#pragma once

#include "ampguard/optim/internal/unscaler.h"

namespace ampguard::internal {

struct UnscalingPlan {
  std::shared_ptr<Unscaler> unscaler;  // With no unscaler, the unscaled gradients are dropped.
  // `scale` and `loss` are fp32 scalars, which kernels::Unscale explains.
  at::Tensor scale;
  at::Tensor loss = {};
  // These leaves, by identity_of(), get scaled gradients, because their step divides by the scale.
  std::unordered_set<const void*> left_scaled = {};
};

// Call this from a hook of the pass, before any node of `graph` runs.
void unscale_this_pass(const std::vector<GraphNode>& graph, UnscalingPlan plan);

}  // namespace ampguard::internal
