#include "ampguard/diagnose/internal/backward_trace.h"

#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <unordered_map>

#include "ampguard/core/internal/precision.h"
#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/diagnose/internal/operator_trace.h"

namespace ampguard::internal {
namespace {

at::Tensor flat_gradient(const at::Tensor& gradient) { return gradient.to_dense().flatten(); }

using NodeHook = std::function<void(const GraphNode&, const Tensors& outputs, const Tensors& inputs)>;

// Calls `hook` after each node of `graph` that `backward` runs. It is removed again, because some nodes outlive the
// graph.
void run_with_node_hook(const std::vector<GraphNode>& graph, const NodeHook& hook,
                        const std::function<void()>& backward) {
  std::mutex mutex;
  std::vector<uintptr_t> handles;
  const ScopeGuard unhook([&] {
    for (size_t index = 0; index < handles.size(); ++index) graph[index].forget(handles[index]);
  });
  handles.reserve(graph.size());
  for (const GraphNode& node : graph) {
    handles.push_back(node.after([&](const Tensors& outputs, const Tensors& inputs) {
      const std::scoped_lock lock(mutex);
      hook(node, outputs, inputs);
    }));
  }
  backward();
}

BackwardOrigin origin_in(const std::vector<GraphNode>& graph, const GraphNode& node, const Tensors& outputs,
                         const Tensors& inputs, size_t output) {
  BackwardOrigin origin{
      .operation = node.name(),
      .source = node,
      .type = outputs[output].scalar_type(),
      .node = node.node,
      .output = output,
      .element = flat_gradient(outputs[output]).isfinite().logical_not().nonzero()[0].item<int64_t>()};
  if (!std::ranges::all_of(inputs, all_finite)) {
    origin.operation = "the sum of the gradients that reach " + node.name();
  } else if (node.name().starts_with("ToCopyBackward") && node.reached_from) {
    // A cast only shows the overflow. The gradient is the work of the node before it, and is still there to read.
    origin.source = graph[*node.reached_from];
    origin.operation = origin.source.name();
    origin.value = flat_gradient(inputs.front())[origin.element].item<double>();
  }
  origin.next_to_loss = origin.source.node == graph.front().node;
  return origin;
}

}  // namespace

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

void BackwardTrace::observe(const at::Tensor& loss, const Tensors& trained, double scale,
                            const std::function<void()>& backward) {
  const std::vector<GraphNode> graph = graph_behind({loss});
  std::vector<BackwardOrigin> origins;
  std::unordered_map<const void*, size_t> origin_by_receiver;
  std::unordered_set<const void*> finished;
  const auto hook = [&](const GraphNode& node, const Tensors& outputs, const Tensors& inputs) {
    finished.insert(node.node);
    Extremes given;
    for (const at::Tensor& input : inputs) given.add(Extremes::of(input));
    for (size_t output = 0; output < outputs.size(); ++output) {
      const Extremes made = Extremes::of(outputs[output]);
      if (made.is_finite()) {
        const double grown = made.largest / std::max(given.largest, scale);
        if (grown > growth) std::tie(growth, steepest) = std::pair(grown, node);
        continue;
      }
      const auto inherited = given.is_finite() ? origin_by_receiver.end() : origin_by_receiver.find(node.node);
      const size_t index = inherited != origin_by_receiver.end() ? inherited->second : origins.size();
      if (index == origins.size()) origins.push_back(origin_in(graph, node, outputs, inputs, output));
      origin_by_receiver.try_emplace(node.receiver_of(output), index);
    }
  };
  // Of the nodes that are ready, the engine runs the one that was made last.
  ScopeGuard on_error([&] {
    for (const GraphNode& node : graph) {
      if (!finished.contains(node.node) && !node.leaf().defined() && (!thrower || node.number() > thrower->number()))
        thrower = node;
    }
  });
  run_with_node_hook(graph, hook, backward);
  on_error.release();

  std::unordered_set<const void*> wanted;
  for (const at::Tensor& leaf : trained) wanted.insert(identity_of(leaf));
  size_t first = origins.size();
  for (const GraphNode& node : graph) {
    const auto found = origin_by_receiver.find(node.node);
    if (found != origin_by_receiver.end() && wanted.contains(identity_of(node.leaf())))
      first = std::min(first, found->second);
  }
  if (first < origins.size()) origin = origins[first];
}

double value_at_origin(const at::Tensor& loss, const BackwardOrigin& origin, const std::function<void()>& backward) {
  double value = NAN;
  const auto hook = [&](const GraphNode& node, const Tensors& outputs, const Tensors& /*inputs*/) {
    if (node.node == origin.node) value = flat_gradient(outputs[origin.output])[origin.element].item<double>();
  };
  run_with_node_hook(graph_behind({loss}), hook, backward);
  return value;
}

std::string find_anomaly(const at::Tensor& loss, const Tensors& parameters) {
  Tensors suspects;
  for (const at::Tensor& parameter : parameters) {
    if (!all_finite(parameter.grad())) suspects.push_back(parameter);
  }
  if (suspects.empty()) return "";

  // Unlike anomaly mode, hooks affect only this graph. If one throws, LibTorch prints any traceback that its node has.
  const auto refuse_nan = [](const GraphNode& node, const Tensors& outputs, const Tensors& /*inputs*/) {
    for (size_t index = 0; index < outputs.size(); ++index) {
      TORCH_CHECK(all_finite(outputs[index]) || !outputs[index].to_dense().isnan().any().item<bool>(), "Function '",
                  node.name(), "' returned nan values in its output ", index, ".");
    }
  };
  Tensors replayed;
  try {
    run_with_node_hook(graph_behind({loss}), refuse_nan, [&] {
      replayed = torch::autograd::grad({loss}, suspects, {}, /*retain_graph=*/false, /*create_graph=*/false,
                                       /*allow_unused=*/true);
    });
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return std::ranges::all_of(replayed, all_finite) ? "" : "backward produced an infinity";
}

}  // namespace ampguard::internal
