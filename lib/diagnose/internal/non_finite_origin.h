// The origin of an inf or a NaN is the first operator of a forward pass, or node of a backward pass, that makes
// non-finite values of finite ones. These functions find it.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ampguard/core/internal/libtorch_private.h"

namespace ampguard::internal {

struct ForwardOrigin {
  std::string operation;
  Tensors inputs;
  at::Tensor output;
};

// Observes the outermost operators that `forward` calls, here and on threads that get this one's at::ThreadLocalState.
std::optional<ForwardOrigin> find_forward_origin(const std::function<void()>& forward);

// Returns the names of those `parameters` that `tensors` were computed from, nearest first.
std::vector<std::string> parameters_behind(const Tensors& tensors, const NamedTensors& parameters);

struct BackwardOrigin {
  std::string operation;
  bool next_to_loss = false;
  at::ScalarType type = at::kFloat;  // This is the gradient's type.
  std::optional<double> value;       // This is the value of one element that did not fit, if it could be read.

  // The node, its output and the index locate that element.
  const void* node = nullptr;
  size_t output = 0;
  int64_t element = 0;
};

// `backward` has to keep the graph of `loss`.
std::optional<BackwardOrigin> find_backward_origin(const at::Tensor& loss, const std::function<void()>& backward);

// Returns the value of the origin's element in another backward pass over the same graph.
double value_at_origin(const at::Tensor& loss, const BackwardOrigin& origin, const std::function<void()>& backward);

// find_anomaly() is an anomaly detection that can tell a loss scale that is too high from a bug in the model.
// Call it after a backward pass that kept its graph. If a gradient is not finite, the pass is repeated on the
// unscaled `loss`, without touching any gradient. Returns what went wrong if that pass is not finite either, and
// otherwise "".
std::string find_anomaly(const at::Tensor& loss, const Tensors& parameters);

}  // namespace ampguard::internal
