// The part of libtorch_private.h that is about autograd's graphs.
#include <ATen/SequenceNumber.h>
#include <ATen/core/VariableHooksInterface.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <algorithm>
#include <mutex>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/scope_guard.h"

namespace ampguard::internal {
namespace {

namespace autograd = torch::autograd;

// Passes on several threads may share a leaf.
std::mutex hooks_mutex;

struct LambdaPreHook final : autograd::FunctionPreHook {
  explicit LambdaPreHook(std::function<Tensors(const Tensors&)> function) : hook(std::move(function)) {}
  Tensors operator()(const Tensors& gradients) override { return hook(gradients); }
  std::function<Tensors(const Tensors&)> hook;
};

// A node has at most one DivertHook, because a leaf's node can outlive any number of passes.
struct DivertHook final : autograd::FunctionPreHook {
  explicit DivertHook(autograd::Node* its_node) : node(its_node) {}

  static DivertHook* of(autograd::Node& node) {
    for (const auto& hook : node.pre_hooks()) {
      if (auto* ours = dynamic_cast<DivertHook*>(hook.get())) return ours;
    }
    return nullptr;
  }
  static std::shared_ptr<GraphNode::Diversion> in_this_pass(autograd::Node& node) {
    const std::scoped_lock lock(hooks_mutex);
    const DivertHook* hook = of(node);
    if (hook == nullptr) return nullptr;
    const auto found = std::ranges::find(hook->passes, ThisPass::id(), &Pass::first);
    return found != hook->passes.end() ? found->second.lock() : nullptr;
  }

  Tensors operator()(const Tensors& gradients) override {
    const auto divert = gradients.front().defined() ? in_this_pass(*node) : nullptr;
    return divert ? Tensors{divert->before_node({.node = node}, gradients.front())} : gradients;
  }

  using Pass = std::pair<int, std::weak_ptr<GraphNode::Diversion>>;
  autograd::Node* node;
  std::vector<Pass> passes;
};

struct WatcherHook {
  at::TensorBase operator()(const at::TensorBase& addend) const {
    const auto node = autograd::get_current_node();
    if (addend.defined() && ThisPass::runs({.node = node.get()}) && !DivertHook::in_this_pass(*node)) {
      watcher->before_sum(leaf->mutable_grad(), at::Tensor(addend));
    }
    return {};
  }

  c10::TensorImpl* leaf;
  std::shared_ptr<LeafWatcher> watcher;
};

struct FirstHook final : autograd::FunctionPreHook {
  Tensors operator()(const Tensors& gradients) override {
    const auto node = autograd::get_current_node();
    const auto diversion = gradients.front().defined() ? DivertHook::in_this_pass(*node) : nullptr;
    if (!diversion || !diversion->before_hooks) return gradients;
    return {diversion->before_hooks({.node = node.get()}, gradients.front())};
  }
};

struct NestedWatch final : c10::DebugInfoBase {
  static std::unique_ptr<at::ObserverContext> before_node(const at::RecordFunction& /*node*/) {
    auto* watch = dynamic_cast<NestedWatch*>(c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::TEST_INFO_2));
    if (watch == nullptr) return nullptr;
    const std::scoped_lock lock(watch->mutex);
    if (watch->seen.insert(ThisPass::id()).second) watch->action();
    return nullptr;
  }

  std::function<void()> action;
  std::mutex mutex;
  std::unordered_set<int> seen;
};

std::vector<GraphNode> walk_from(const std::vector<autograd::Node*>& starts, std::unordered_set<const void*> seen) {
  std::vector<GraphNode> graph;
  const auto reach = [&](autograd::Node* node, std::optional<size_t> from) {
    if (node != nullptr && seen.insert(node).second) graph.push_back({.node = node, .reached_from = from});
  };
  for (autograd::Node* start : starts) reach(start, std::nullopt);
  for (size_t next = 0; next < graph.size(); ++next) {
    for (const auto& edge : graph[next].node->next_edges()) reach(edge.function.get(), next);
  }
  return graph;
}

}  // namespace

std::string GraphNode::name() const { return node->name(); }
uint64_t GraphNode::number() const { return node->sequence_nr(); }
uint64_t GraphNode::thread() const { return node->thread_id(); }
const void* GraphNode::receiver_of(size_t output) const { return node->next_edge(output).function.get(); }
std::optional<c10::Stream> GraphNode::stream() const { return node->stream(); }
void GraphNode::before(std::function<void()> action) const {
  node->add_pre_hook(std::make_unique<LambdaPreHook>([action = std::move(action)](const Tensors& gradients) {
    action();
    return gradients;
  }));
}
void GraphNode::forget(uintptr_t watcher) const { node->del_post_hook(watcher); }
uint64_t next_node_number() { return at::sequence_number::peek(); }

at::Tensor GraphNode::leaf() const {
  const auto* accumulator = dynamic_cast<const autograd::AccumulateGrad*>(node);
  return accumulator != nullptr ? accumulator->variable : at::Tensor();
}

uintptr_t GraphNode::after(Watcher watcher) const {
  return node->add_post_hook(std::make_unique<autograd::utils::LambdaPostHook>(
      [watcher = std::move(watcher)](const Tensors& outputs, const Tensors& inputs) {
        watcher(outputs, inputs);
        return outputs;
      }));
}

bool GraphNode::has_watchers() const { return !node->post_hooks().empty(); }

bool GraphNode::has_user_hooks() const {
  const at::Tensor variable = leaf();
  if (!variable.defined() || autograd::impl::hooks(variable).empty()) return false;
  const auto& hooks = autograd::impl::get_autograd_meta(variable)->cpp_hooks_list_;
  return hooks && std::ranges::any_of(
                      *hooks, [](const auto& hook) { return hook && hook.template target<WatcherHook>() == nullptr; });
}

bool GraphNode::is_custom_function() const {
  const std::string_view type = typeid(*node).name();
  return type.find("CppNode") != std::string_view::npos || type.find("PyNode") != std::string_view::npos;
}

bool GraphNode::leads_to(const std::unordered_set<const void*>& nodes) const {
  return std::ranges::any_of(node->next_edges(), [&](const auto& edge) { return nodes.contains(edge.function.get()); });
}

void GraphNode::divert(const std::shared_ptr<Diversion>& diversion) const {
  const std::scoped_lock lock(hooks_mutex);
  if (DivertHook::of(*node) == nullptr) node->add_pre_hook(std::make_unique<DivertHook>(node));
  auto& passes = DivertHook::of(*node)->passes;
  std::erase_if(passes, [](const auto& pass) { return pass.second.expired(); });
  passes.emplace_back(ThisPass::id(), diversion);
  auto& hooks = autograd::impl::hooks(leaf());
  if (diversion->before_hooks && has_user_hooks() && dynamic_cast<FirstHook*>(hooks.front().get()) == nullptr)
    hooks.insert(hooks.begin(), std::make_unique<FirstHook>());
}

int ThisPass::id() { return autograd::get_current_graph_task_id(); }
size_t ThisPass::size() { return autograd::get_current_graph_task_nodes_in_graph()->size(); }

std::optional<GraphNode> ThisPass::node() {
  const auto running = autograd::get_current_node();
  return running ? std::optional(GraphNode{.node = running.get()}) : std::nullopt;
}

std::vector<GraphNode> ThisPass::nodes() {
  std::vector<GraphNode> all;
  for (autograd::Node* node : *autograd::get_current_graph_task_nodes_in_graph()) all.push_back({.node = node});
  return all;
}

bool ThisPass::has(const GraphNode& node) {
  return autograd::get_current_graph_task_nodes_in_graph()->contains(node.node);
}

bool ThisPass::runs(const GraphNode& node) {
  const auto& chosen = *autograd::get_current_graph_task_exec_info();
  const auto found = chosen.find(node.node);
  return chosen.empty() || (found != chosen.end() && found->second.needed_);
}

bool ThisPass::has_fp16() {
  // The answer is cached, because each leaf of a pass asks.
  thread_local std::pair<int, bool> last = {-1, false};
  const auto takes_fp16 = [](const autograd::Node* node) {
    for (size_t input = 0; input < node->num_inputs(); ++input) {
      if (node->input_metadata(input).dtype() == at::kHalf) return true;
    }
    return false;
  };
  if (last.first != id())
    last = {id(), std::ranges::any_of(*autograd::get_current_graph_task_nodes_in_graph(), takes_fp16)};
  return last.second;
}

// A nested pass takes over the thread's observers and debug info, and the engine puts both back after the node.
void ThisPass::when_one_is_nested(std::function<void()> action) {
  const auto watch = std::make_shared<NestedWatch>();
  watch->action = std::move(action);
  watch->seen = {id()};
  c10::ThreadLocalDebugInfo::_push(c10::DebugInfoKind::TEST_INFO_2, watch);
  at::addThreadLocalCallback(
      at::RecordFunctionCallback(NestedWatch::before_node).scopes({at::RecordScope::BACKWARD_FUNCTION}));
}

GraphNode node_of(const at::Tensor& result) { return {.node = result.grad_fn().get()}; }

std::vector<GraphNode> graph_behind(const Tensors& roots, const Tensors& ends) {
  std::vector<autograd::Node*> starts;
  std::unordered_set<const void*> seen;
  for (const at::Tensor& root : roots) starts.push_back(root.grad_fn().get());
  for (const at::Tensor& end : ends) seen.insert(end.grad_fn().get());
  return walk_from(starts, std::move(seen));
}

std::vector<GraphNode> graph_behind_nodes(const std::vector<GraphNode>& roots) {
  std::vector<autograd::Node*> starts;
  for (const GraphNode& root : roots) {
    for (const auto& edge : root.node->next_edges()) starts.push_back(edge.function.get());
  }
  return walk_from(starts, {});
}

Tensors leaves_of(const std::vector<GraphNode>& graph) {
  Tensors leaves;
  for (const GraphNode& node : graph) {
    if (at::Tensor leaf = node.leaf(); leaf.defined()) leaves.push_back(std::move(leaf));
  }
  return leaves;
}

void at_end_of_backward(std::function<void()> action) {
  autograd::Engine::get_default_engine().queue_callback(std::move(action));
}

std::shared_ptr<void> when_gradient_arrives(const at::Tensor& parameter, std::function<void()> on_gradient) {
  if (!parameter.requires_grad()) return nullptr;
  auto node = autograd::impl::try_get_grad_accumulator(parameter);
  if (!node) return nullptr;
  const uintptr_t key = GraphNode{.node = node.get()}.after(
      [on_gradient = std::move(on_gradient), stream = current_stream(parameter.device())](const auto&... /*tensors*/) {
        if (current_stream(stream.device()) == stream) on_gradient();
      });
  return {node.get(), [node, key](void* /*same_node*/) { node->del_post_hook(key); }};
}

std::shared_ptr<LeafWatcher> watcher_of(const at::Tensor& leaf, std::shared_ptr<LeafWatcher> (*make)()) {
  // No backward pass reaches such a tensor, and it takes no hook.
  if (leaf.is_inference() || !leaf.is_leaf() || !(leaf.is_floating_point() || leaf.is_complex())) return make();
  const std::scoped_lock lock(hooks_mutex);
  const autograd::AutogradMeta* meta = autograd::impl::get_autograd_meta(leaf);
  if (meta != nullptr && meta->cpp_hooks_list_) {
    for (const auto& hook : *meta->cpp_hooks_list_) {
      if (const auto* ours = hook.target<WatcherHook>()) return ours->watcher;
    }
  }
  // A frozen leaf refuses a new hook, but keeps one that it already has.
  const ScopeGuard as_it_was([&, tracked = leaf.requires_grad()] { leaf.set_requires_grad(tracked); });
  leaf.set_requires_grad(true);
  const WatcherHook hook{.leaf = leaf.unsafeGetTensorImpl(), .watcher = make()};
  at::impl::GetVariableHooks()->_register_hook(leaf, hook);
  return hook.watcher;
}

void give_backward_in_fp32(const at::Tensor& result) {
  result.grad_fn()->add_pre_hook(std::make_unique<LambdaPreHook>([](const Tensors& gradients) {
    return gradients.front().defined() ? Tensors{gradients.front().to(at::kFloat)} : gradients;
  }));
}

at::Tensor standing_in_for(const at::Tensor& source, const at::Tensor& values) {
  at::Tensor stand_in = values.variable_data();
  autograd::impl::set_gradient_edge(stand_in, autograd::impl::gradient_edge(source));
  return stand_in;
}

std::shared_ptr<void> suspend_hooks(const at::Tensor& leaf) {
  auto& hooks = autograd::impl::hooks(leaf);
  if (hooks.empty()) return nullptr;
  auto taken = std::make_shared<std::remove_reference_t<decltype(hooks)>>(std::exchange(hooks, {}));
  return {nullptr, [leaf, taken](void* /*nothing*/) { autograd::impl::hooks(leaf).swap(*taken); }};
}

}  // namespace ampguard::internal
