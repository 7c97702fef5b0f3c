// Finds the first operator of a forward pass, or node of a backward pass, that makes non-finite values of finite ones.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ampguard/core/internal/libtorch_private.h"

namespace ampguard::internal {

struct ForwardCulprit {
  std::string operation;
  Tensors inputs;
  at::Tensor output;
};

// Watches the operators that `forward` calls itself, here and on threads that get this one's at::ThreadLocalState.
std::optional<ForwardCulprit> watch_forward(const std::function<void()>& forward);

// The names of those `parameters` that `tensors` were computed from, nearest first.
std::vector<std::string> parameters_behind(const Tensors& tensors, const NamedTensors& parameters);

using NodeWatcher = std::function<void(const GraphNode&, const Tensors& outputs, const Tensors& inputs)>;
// Calls `watcher` after each node of `graph` that `backward` runs.
void run_watched(const std::vector<GraphNode>& graph, const NodeWatcher& watcher,
                 const std::function<void()>& backward);

struct BackwardCulprit {
  std::string operation;
  bool next_to_loss = false;
  at::ScalarType type = at::kFloat;  // of the gradient
  std::optional<double> value;       // of one element that did not fit, if it was there to be read

  // Which element that is.
  const void* node = nullptr;
  size_t output = 0;
  int64_t element = 0;
};

// `backward` has to keep the graph of `loss`.
std::optional<BackwardCulprit> watch_backward(const at::Tensor& loss, const std::function<void()>& backward);

// What the culprit's element comes to in another backward pass over the same graph.
double value_in(const at::Tensor& loss, const BackwardCulprit& culprit, const std::function<void()>& backward);

}  // namespace ampguard::internal
