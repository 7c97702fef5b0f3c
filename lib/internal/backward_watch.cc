#include "ampguard/internal/backward_watch.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <unordered_map>

#include "ampguard/internal/on_exit.h"
#include "ampguard/internal/precision.h"

namespace ampguard::internal {
namespace {

using torch::autograd::Node;

struct Graph {
  std::vector<Node*> nodes;  // breadth first
  std::unordered_map<const Node*, const Node*> reached_from;
};

Graph graph_of(const Tensors& roots) {
  Graph graph;
  const auto reach = [&](Node* node, const Node* from) {
    if (node != nullptr && graph.reached_from.emplace(node, from).second) graph.nodes.push_back(node);
  };
  for (const at::Tensor& root : roots) reach(root.grad_fn().get(), nullptr);
  for (size_t next = 0; next < graph.nodes.size();) {
    const Node* node = graph.nodes[next++];
    for (const auto& edge : node->next_edges()) reach(edge.function.get(), node);
  }
  return graph;
}

using NodeWatcher = std::function<void(const Node&, const Tensors& outputs, const Tensors& inputs)>;

// The hooks are taken off again, because some nodes outlive the graph.
void run_watched(const Graph& graph, const NodeWatcher& watcher, const std::function<void()>& backward) {
  std::mutex engine_threads;
  std::vector<std::pair<Node*, uintptr_t>> hooks;
  const OnExit unhook([&] {
    for (const auto& [node, key] : hooks) node->del_post_hook(key);
  });
  for (Node* node : graph.nodes) {
    const auto hook = [&, node](const Tensors& outputs, const Tensors& inputs) {
      const std::scoped_lock lock(engine_threads);
      watcher(*node, outputs, inputs);
      return outputs;
    };
    hooks.emplace_back(node, node->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(hook)));
  }
  backward();
}

at::Tensor flat(const at::Tensor& gradient) { return gradient.to_dense().flatten(); }

}  // namespace

std::vector<std::string> parameters_behind(const Tensors& tensors, const NamedTensors& parameters) {
  std::unordered_map<const void*, std::string> unlisted;
  for (const auto& item : parameters) unlisted.emplace(item->unsafeGetTensorImpl(), item.key());
  Tensors leaves = tensors;
  for (const Node* node : graph_of(tensors).nodes) {
    if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node)) leaves.push_back(leaf->variable);
  }
  std::vector<std::string> names;
  for (const at::Tensor& leaf : leaves) {
    if (auto found = unlisted.extract(leaf.unsafeGetTensorImpl())) names.push_back(found.mapped());
  }
  return names;
}

std::optional<BackwardCulprit> watch_backward(const at::Tensor& loss, const std::function<void()>& backward) {
  const Graph graph = graph_of({loss});
  std::optional<BackwardCulprit> culprit;
  const auto watcher = [&](const Node& node, const Tensors& outputs, const Tensors& inputs) {
    if (culprit) return;
    const auto bad = std::ranges::find_if_not(outputs, all_finite);
    if (bad == outputs.end()) return;
    culprit = {.operation = node.name(),
               .type = bad->scalar_type(),
               .value = std::nullopt,
               .node = &node,
               .output = static_cast<size_t>(bad - outputs.begin()),
               .element = flat(*bad).isfinite().logical_not().nonzero()[0].item<int64_t>()};
    const Node* source = &node;
    if (!std::ranges::all_of(inputs, all_finite)) {
      culprit->operation = "the sum of the gradients that reach " + node.name();
    } else if (node.name().starts_with("ToCopyBackward") && graph.reached_from.at(&node) != nullptr) {
      // A cast only shows the overflow. The gradient is the work of the node before it, and is still there to read.
      source = graph.reached_from.at(&node);
      culprit->operation = source->name();
      culprit->value = flat(inputs.front())[culprit->element].item<double>();
    }
    culprit->next_to_loss = source == graph.nodes.front();
  };
  run_watched(graph, watcher, backward);
  return culprit;
}

double value_in(const at::Tensor& loss, const BackwardCulprit& culprit, const std::function<void()>& backward) {
  double value = NAN;
  const auto watcher = [&](const Node& node, const Tensors& outputs, const Tensors& /*inputs*/) {
    if (&node == culprit.node) value = flat(outputs[culprit.output])[culprit.element].item<double>();
  };
  run_watched(graph_of({loss}), watcher, backward);
  return value;
}

}  // namespace ampguard::internal
