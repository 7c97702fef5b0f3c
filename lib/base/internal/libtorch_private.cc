#include "ampguard/base/internal/libtorch_private.h"

#include <ATen/Parallel.h>
#include <ATen/SequenceNumber.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/VariableHooksInterface.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_validate_sparse_compressed_tensor_args.h>
#include <ATen/ops/_validate_sparse_coo_tensor_args.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ConstexprCrc.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <mutex>
#include <unordered_set>

#include "ampguard/base/internal/on_exit.h"

namespace ampguard::internal {
namespace {

using c10::impl::VirtualGuardImpl;

// Every supported LibTorch can make a storage refuse all access, but only the newest can undo that. An explicit
// instantiation may name a private member, and stops compiling if that member ever goes.
bool c10::StorageImpl::* refusal_flag();

template <bool c10::StorageImpl::* kFlag>
struct RefusalFlag {
  friend bool c10::StorageImpl::* refusal_flag() { return kFlag; }
};
template struct RefusalFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

struct SchedulersHeir : torch::optim::LRScheduler {
  static unsigned& count_of(LRScheduler& any) { return any.*&SchedulersHeir::step_count_; }
  static std::vector<double> rates_of(const LRScheduler& any) { return (any.*&SchedulersHeir::get_current_lrs)(); }
};

struct BeforeNode final : torch::autograd::FunctionPreHook {
  explicit BeforeNode(std::function<void()> to_do) : action(std::move(to_do)) {}
  Tensors operator()(const Tensors& gradients) override {
    action();
    return gradients;
  }
  std::function<void()> action;
};

// A parameter has one, however many optimizers have held it.
struct SumHook {
  struct Shared {
    std::mutex mutex;
    std::vector<std::weak_ptr<OnSum>> actions;
  };

  void forget_the_dead() const {
    std::erase_if(shared->actions, [](const std::weak_ptr<OnSum>& action) { return action.expired(); });
  }
  at::TensorBase operator()(const at::TensorBase& addend) const {
    const std::scoped_lock lock(shared->mutex);
    forget_the_dead();
    for (const std::weak_ptr<OnSum>& action : shared->actions) {
      if (const auto wanted = action.lock()) (*wanted)(owner->mutable_grad(), at::Tensor(addend));
    }
    return {};
  }

  c10::TensorImpl* owner;
  std::shared_ptr<Shared> shared = std::make_shared<Shared>();
};

SumHook sum_hook_of(const at::Tensor& parameter) {
  if (const auto& hooks = torch::autograd::impl::get_autograd_meta(parameter)->cpp_hooks_list_) {
    for (const auto& hook : *hooks) {
      if (const auto* ours = hook.target<SumHook>()) return *ours;
    }
  }
  SumHook hook{.owner = parameter.unsafeGetTensorImpl()};
  at::impl::GetVariableHooks()->_register_hook(parameter, hook);
  return hook;
}

}  // namespace

at::Tensor unchecked_sparse_tensor(const at::Tensor& indices, const at::Tensor& values, at::IntArrayRef sizes) {
  return at::_sparse_coo_tensor_unsafe(indices, values, sizes, values.options().layout(at::kSparse));
}

at::Tensor checked_sparse_tensor(const at::Tensor& indices, const at::Tensor& values, at::IntArrayRef sizes,
                                 bool merged) {
  at::_validate_sparse_coo_tensor_args(indices, values, sizes, merged);
  return at::_sparse_coo_tensor_unsafe(indices, values, sizes, values.options().layout(at::kSparse), merged);
}

at::Tensor checked_compressed_tensor(const at::Tensor& compressed, const at::Tensor& plain, const at::Tensor& values,
                                     at::IntArrayRef sizes, at::Layout layout) {
  at::_validate_sparse_compressed_tensor_args(compressed, plain, values, sizes, layout);
  return at::_sparse_compressed_tensor_unsafe(compressed, plain, values, sizes, values.options().layout(layout));
}

void take_memory(const at::Tensor& tensor, const char* why) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap(at::DataPtr(nullptr, tensor.device()));
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(why);
}

void give_memory(const at::Tensor& tensor, const at::Tensor& bytes) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  storage.*refusal_flag() = false;
  storage.set_data_ptr_noswap(bytes.storage().set_data_ptr(at::DataPtr(nullptr, bytes.device())));
}

at::Device current_cuda_device() { return VirtualGuardImpl(at::kCUDA).getDevice(); }
void set_current_device(at::Device device) { VirtualGuardImpl(device.type()).setDevice(device); }
c10::Stream current_stream(at::Device device) { return VirtualGuardImpl(device.type()).getStream(device); }
c10::Stream high_priority_stream(at::Device device) {
  return VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

void on_each_libtorch_thread(const std::function<void()>& work) {
  const at::Tensor one_for_each = at::empty({at::get_num_threads()}, at::kByte);
  at::TensorIteratorConfig()
      .add_const_input(one_for_each)
      .check_all_same_dtype(false)
      .build()
      .for_each([&](char** /*data*/, const int64_t* /*strides*/, int64_t /*inner*/, int64_t /*outer*/) { work(); },
                /*grain_size=*/1);
}

void without_dispatch_key(c10::DispatchKey key, const std::function<void()>& work) {
  const c10::impl::ExcludeDispatchKeyGuard excluded(key);
  work();
}

unsigned& step_count_of(torch::optim::LRScheduler& scheduler) { return SchedulersHeir::count_of(scheduler); }
std::vector<double> rates_seen_by(const torch::optim::LRScheduler& scheduler) {
  return SchedulersHeir::rates_of(scheduler);
}

uint64_t crc64(uint64_t so_far, const void* data, size_t bytes) {
  return c10::util::detail::crc64impl(so_far, static_cast<const char*>(data), bytes);
}

std::string GraphNode::name() const { return node->name(); }
uint64_t GraphNode::number() const { return node->sequence_nr(); }
std::optional<c10::Stream> GraphNode::stream() const { return node->stream(); }
void GraphNode::before(std::function<void()> action) const {
  node->add_pre_hook(std::make_unique<BeforeNode>(std::move(action)));
}
void GraphNode::forget(uintptr_t watcher) const { node->del_post_hook(watcher); }
uint64_t next_node_number() { return at::sequence_number::peek(); }

at::Tensor GraphNode::leaf() const {
  const auto* accumulator = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
  return accumulator != nullptr ? accumulator->variable : at::Tensor();
}

uintptr_t GraphNode::after(Watcher watcher) const {
  return node->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
      [watcher = std::move(watcher)](const Tensors& outputs, const Tensors& inputs) {
        watcher(outputs, inputs);
        return outputs;
      }));
}

std::vector<GraphNode> graph_behind(const Tensors& roots, const Tensors& ends) {
  std::vector<GraphNode> graph;
  std::unordered_set<const void*> seen;
  for (const at::Tensor& end : ends) seen.insert(end.grad_fn().get());
  const auto reach = [&](torch::autograd::Node* node, std::optional<size_t> from) {
    if (node != nullptr && seen.insert(node).second) graph.push_back({.node = node, .reached_from = from});
  };
  for (const at::Tensor& root : roots) reach(root.grad_fn().get(), std::nullopt);
  for (size_t next = 0; next < graph.size(); ++next) {
    for (const auto& edge : graph[next].node->next_edges()) reach(edge.function.get(), next);
  }
  return graph;
}

Tensors leaves_of(const std::vector<GraphNode>& graph) {
  Tensors leaves;
  for (const GraphNode& node : graph) {
    if (at::Tensor leaf = node.leaf(); leaf.defined()) leaves.push_back(std::move(leaf));
  }
  return leaves;
}

void at_end_of_backward(std::function<void()> action) {
  torch::autograd::Engine::get_default_engine().queue_callback(std::move(action));
}

std::shared_ptr<void> when_gradient_arrives(const at::Tensor& parameter, std::function<void()> on_gradient) {
  if (!parameter.requires_grad()) return nullptr;
  auto node = torch::autograd::impl::try_get_grad_accumulator(parameter);
  if (!node) return nullptr;
  const uintptr_t key = GraphNode{.node = node.get(), .reached_from = std::nullopt}.after(
      [on_gradient = std::move(on_gradient), stream = current_stream(parameter.device())](const auto&... /*tensors*/) {
        if (current_stream(stream.device()) == stream) on_gradient();
      });
  return {node.get(), [node, key](void* /*same_node*/) { node->del_post_hook(key); }};
}

std::shared_ptr<void> before_gradient_is_added(const at::Tensor& parameter, OnSum on_sum) {
  // Only a parameter that is not frozen takes a hook, but it keeps one.
  const OnExit as_it_was([&, tracked = parameter.requires_grad()] { parameter.set_requires_grad(tracked); });
  parameter.set_requires_grad(true);
  const SumHook hook = sum_hook_of(parameter);
  auto action = std::make_shared<OnSum>(std::move(on_sum));
  const std::scoped_lock lock(hook.shared->mutex);
  hook.forget_the_dead();
  hook.shared->actions.emplace_back(action);
  return action;
}

std::shared_ptr<void> suspend_hooks(const at::Tensor& leaf) {
  auto& hooks = torch::autograd::impl::hooks(leaf);
  if (hooks.empty()) return nullptr;
  auto taken = std::make_shared<std::remove_reference_t<decltype(hooks)>>(std::exchange(hooks, {}));
  return {nullptr, [leaf, taken](void* /*nothing*/) { torch::autograd::impl::hooks(leaf).swap(*taken); }};
}

}  // namespace ampguard::internal
