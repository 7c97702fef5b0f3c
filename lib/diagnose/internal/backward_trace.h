// Observes the nodes of a backward pass, to find the one whose inf or NaN reaches a parameter's gradient.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ampguard/core/internal/libtorch_private.h"

namespace ampguard::internal {

// Returns the names of those `parameters` that `tensors` were computed from, nearest first.
std::vector<std::string> parameters_behind(const Tensors& tensors, const NamedTensors& parameters);

struct BackwardOrigin {
  std::string operation;
  GraphNode source;
  bool next_to_loss = false;
  at::ScalarType type = at::kFloat;  // This is the gradient's type.
  std::optional<double> value =
      std::nullopt;  // This is the value of one element that did not fit, if it could be read.

  // The node, its output and the index locate that element.
  const void* node = nullptr;
  size_t output = 0;
  int64_t element = 0;
};

// The nodes in a BackwardTrace are valid for as long as the loss lives.
struct BackwardTrace {
  // `backward` starts from a gradient of `scale`, and has to keep the graph of `loss`.
  void observe(const at::Tensor& loss, const Tensors& trained, double scale, const std::function<void()>& backward);

  // A value that is masked away before it reaches one of `trained` has no origin here.
  std::optional<BackwardOrigin> origin;
  // This node has enlarged its gradient most, by the factor `growth`.
  std::optional<GraphNode> steepest;
  double growth = 0;
  std::optional<GraphNode> thrower;
};

// Returns the value of the origin's element in another backward pass over the same graph.
double value_at_origin(const at::Tensor& loss, const BackwardOrigin& origin, const std::function<void()>& backward);

// find_anomaly() is an anomaly detection that can tell a loss scale that is too high from a bug in the model.
// Call it after a backward pass that kept its graph. If a gradient is not finite, the pass is repeated on the
// unscaled `loss`, without touching any gradient. Returns what went wrong if that pass is not finite either, and
// otherwise "".
std::string find_anomaly(const at::Tensor& loss, const Tensors& parameters);

}  // namespace ampguard::internal
