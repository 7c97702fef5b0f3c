#include "ampguard/diagnose/internal/watch.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <unordered_map>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/core/internal/scope_guard.h"

namespace ampguard::internal {
namespace {

at::Tensor flat(const at::Tensor& gradient) { return gradient.to_dense().flatten(); }

}  // namespace

// The hooks are taken off again, because some nodes outlive the graph.
void run_watched(const std::vector<GraphNode>& graph, const NodeWatcher& watcher,
                 const std::function<void()>& backward) {
  std::mutex engine_threads;
  std::vector<uintptr_t> hooks;
  const ScopeGuard unhook([&] {
    for (size_t index = 0; index < hooks.size(); ++index) graph[index].forget(hooks[index]);
  });
  hooks.reserve(graph.size());
  for (const GraphNode& node : graph) {
    hooks.push_back(node.after([&](const Tensors& outputs, const Tensors& inputs) {
      const std::scoped_lock lock(engine_threads);
      watcher(node, outputs, inputs);
    }));
  }
  backward();
}

std::vector<std::string> parameters_behind(const Tensors& tensors, const NamedTensors& parameters) {
  std::unordered_map<const void*, std::string> unlisted;
  for (const auto& item : parameters) unlisted.emplace(identity_of(*item), item.key());
  Tensors leaves = tensors;
  for (const GraphNode& node : graph_behind(tensors)) leaves.push_back(node.leaf());
  std::vector<std::string> names;
  for (const at::Tensor& leaf : leaves) {
    if (auto found = unlisted.extract(identity_of(leaf))) names.push_back(found.mapped());
  }
  return names;
}

std::optional<BackwardCulprit> watch_backward(const at::Tensor& loss, const std::function<void()>& backward) {
  const std::vector<GraphNode> graph = graph_behind({loss});
  std::optional<BackwardCulprit> culprit;
  const auto watcher = [&](const GraphNode& node, const Tensors& outputs, const Tensors& inputs) {
    if (culprit) return;
    const auto bad = std::ranges::find_if_not(outputs, all_finite);
    if (bad == outputs.end()) return;
    culprit = {.operation = node.name(),
               .type = bad->scalar_type(),
               .value = std::nullopt,
               .node = node.node,
               .output = static_cast<size_t>(bad - outputs.begin()),
               .element = flat(*bad).isfinite().logical_not().nonzero()[0].item<int64_t>()};
    const GraphNode* source = &node;
    if (!std::ranges::all_of(inputs, all_finite)) {
      culprit->operation = "the sum of the gradients that reach " + node.name();
    } else if (node.name().starts_with("ToCopyBackward") && node.reached_from) {
      // A cast only shows the overflow. The gradient is the work of the node before it, and is still there to read.
      source = &graph[*node.reached_from];
      culprit->operation = source->name();
      culprit->value = flat(inputs.front())[culprit->element].item<double>();
    }
    culprit->next_to_loss = source == graph.data();
  };
  run_watched(graph, watcher, backward);
  return culprit;
}

double value_in(const at::Tensor& loss, const BackwardCulprit& culprit, const std::function<void()>& backward) {
  double value = NAN;
  const auto watcher = [&](const GraphNode& node, const Tensors& outputs, const Tensors& /*inputs*/) {
    if (node.node == culprit.node) value = flat(outputs[culprit.output])[culprit.element].item<double>();
  };
  run_watched(graph_behind({loss}), watcher, backward);
  return value;
}

}  // namespace ampguard::internal
