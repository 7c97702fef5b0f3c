#include "ampguard/testing/graph.h"

#ifdef AMPGUARD_WITH_CUDA
#include <ATen/cuda/CUDAGraph.h>

#include "ampguard/core/internal/scope_guard.h"
#else
#include "simulator/simulator.h"
#endif

namespace ampguard::testing {

std::function<void()> capture_graph(const std::function<void()>& work) {
#ifdef AMPGUARD_WITH_CUDA
  const auto graph = std::make_shared<at::cuda::CUDAGraph>();
  graph->capture_begin();
  const internal::ScopeGuard end([&] { graph->capture_end(); });
  work();
  return [graph] { graph->replay(); };
#else
  return simulator::capture(work);
#endif
}

}  // namespace ampguard::testing
