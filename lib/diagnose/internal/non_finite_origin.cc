#include "ampguard/diagnose/internal/non_finite_origin.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <mutex>
#include <span>
#include <string_view>
#include <unordered_map>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/core/internal/scope_guard.h"
#include "kernels/ieee.h"

// RecordFunction::inputs() checks a field that only a LibTorch built without NDEBUG sets, and no release is.
#ifndef NDEBUG
#error "compile ampguard with NDEBUG, as LibTorch is"
#endif

namespace ampguard::internal {
namespace {

// A callback is a plain function pointer, so what it finds has to be global.
std::mutex search_mutex;
std::mutex origin_mutex;
std::optional<ForwardOrigin> first_origin;
// recompute() keeps a copy of the callbacks with its thread state, and may call them after the watch has ended.
std::atomic<bool> is_searching = false;
// Operators inside others work on scratch memory, and mean nothing to the model's author.
thread_local int operator_depth = 0;

struct FiniteInputs : at::ObserverContext {
  Tensors tensors;
};

Tensors tensors_among(std::span<const c10::IValue> values) {
  Tensors tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
    if (value.isTensorList()) std::ranges::copy(value.toTensorVector(), std::back_inserter(tensors));
  }
  return tensors;
}

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
  const std::string_view name = call.name();
  if (const bool nested = operator_depth++ > 0;
      nested || !is_searching || name.find("empty") != std::string_view::npos || name.starts_with("aten::resize"))
    return nullptr;
  // An infinity that was asked for, as in a mask, is no accident.
  const auto asks_for_one = [](const c10::IValue& value) { return value.isDouble() && !is_finite(value.toDouble()); };
  auto inputs = std::make_unique<FiniteInputs>();
  inputs->tensors = tensors_among(std::span(call.inputs().data(), call.inputs().size()));
  const at::DisableRecordFunctionGuard unobserved;
  if (std::ranges::any_of(call.inputs(), asks_for_one) || !std::ranges::all_of(inputs->tensors, all_finite))
    return nullptr;
  return inputs;
}

void after_operator(const at::RecordFunction& call, at::ObserverContext* context) {
  --operator_depth;
  if (context == nullptr) return;
  const at::DisableRecordFunctionGuard unobserved;
  for (const at::Tensor& output : tensors_among(call.outputs())) {
    if (all_finite(output)) continue;
    const std::scoped_lock lock(origin_mutex);
    if (!first_origin) first_origin = {call.name(), dynamic_cast<FiniteInputs&>(*context).tensors, output};
  }
}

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

}  // namespace

std::optional<ForwardOrigin> find_forward_origin(const std::function<void()>& forward) {
  const std::scoped_lock lock(search_mutex);
  const at::CallbackHandle handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(before_operator, after_operator)
                                     .needsInputs(true)
                                     .needsOutputs(true)
                                     .scopes({at::RecordScope::FUNCTION}));
  const ScopeGuard stop([&] {
    is_searching = false;
    at::removeCallback(handle);
    first_origin.reset();
  });
  is_searching = true;
  forward();
  return first_origin;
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

std::optional<BackwardOrigin> find_backward_origin(const at::Tensor& loss, const std::function<void()>& backward) {
  const std::vector<GraphNode> graph = graph_behind({loss});
  std::optional<BackwardOrigin> origin;
  const auto hook = [&](const GraphNode& node, const Tensors& outputs, const Tensors& inputs) {
    if (origin) return;
    const auto bad = std::ranges::find_if_not(outputs, all_finite);
    if (bad == outputs.end()) return;
    origin = {.operation = node.name(),
              .type = bad->scalar_type(),
              .value = std::nullopt,
              .node = node.node,
              .output = static_cast<size_t>(bad - outputs.begin()),
              .element = flat_gradient(*bad).isfinite().logical_not().nonzero()[0].item<int64_t>()};
    const GraphNode* source = &node;
    if (!std::ranges::all_of(inputs, all_finite)) {
      origin->operation = "the sum of the gradients that reach " + node.name();
    } else if (node.name().starts_with("ToCopyBackward") && node.reached_from) {
      // A cast only shows the overflow. The gradient is the work of the node before it, and is still there to read.
      source = &graph[*node.reached_from];
      origin->operation = source->name();
      origin->value = flat_gradient(inputs.front())[origin->element].item<double>();
    }
    origin->next_to_loss = source == graph.data();
  };
  run_with_node_hook(graph, hook, backward);
  return origin;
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
