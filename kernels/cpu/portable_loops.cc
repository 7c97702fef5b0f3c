#include "kernels/cpu/chunk_loops.h"
#include "kernels/scalar_lanes.h"

namespace ampguard::kernels::cpu {
namespace {
#include "kernels/update_rule.inc"
}  // namespace

Partial measure_portably(const TensorSlot& slot, Span span, float unscale) {
  Partial partial;
  for (int64_t at = span.begin; at < span.end; ++at) {
    add_element(partial, load_gradient<ScalarLanes>(slot, at) * unscale);
  }
  return partial;
}

void commit_portably(const CommitWork& work) {
  for (int64_t at = work.span.begin; at < work.span.end; ++at) commit_elements<ScalarLanes>(work, at);
}

void direct_portably(const CommitWork& work, bool is_applied) {
  for (int64_t at = work.span.begin; at < work.span.end; ++at) direct_elements<ScalarLanes>(work, is_applied, at);
}

int64_t unscale_portably(const UnscaleSlot& slot, Span span, float factor) {
  int64_t non_finite = 0;
  for (int64_t at = span.begin; at < span.end; ++at) {
    non_finite += is_finite(unscale_elements<ScalarLanes>(slot, factor, at)) ? 0 : 1;
  }
  return non_finite;
}

std::vector<ChunkLoops> available_loops() {
  std::vector<ChunkLoops> loops = vector_loops();
  loops.push_back({.name = "portable",
                   .measure = [](const TensorSlot& slot, Span span, float unscale,
                                 const TensorSlot& /*next*/) { return measure_portably(slot, span, unscale); },
                   .commit = [](const CommitWork& work, const TensorSlot& /*next*/) { commit_portably(work); },
                   .unscale = unscale_portably});
  return loops;
}

}  // namespace ampguard::kernels::cpu
