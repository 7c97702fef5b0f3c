#pragma once

#include <functional>

namespace ampguard::testing {

// This function captures what `work` queues on the current stream, which must not be the default one, in LibTorch's
// CUDA graph or in the simulator's. The result replays that graph.
std::function<void()> capture_graph(const std::function<void()>& work);

}  // namespace ampguard::testing
