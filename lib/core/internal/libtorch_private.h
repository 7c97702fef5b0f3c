// Every use that the library makes of LibTorch's private interfaces, each with its reason. These can change in any
// release of LibTorch, so libtorch_private_test.cc checks what each is relied on for, and tools/lint keeps them here.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/Stream.h>

#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <unordered_set>

#include "ampguard/core/types.h"

namespace torch::autograd {
struct Node;
}
namespace torch::jit {
struct Module;
}
namespace torch::optim {
class LRScheduler;
class Optimizer;
class OptimizerOptions;
}  // namespace torch::optim

namespace ampguard::internal {

// Identities serve as keys in maps, whereas the public is_same() and is_alias_of() only compare two tensors.
inline const void* identity_of(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }
inline const void* identity_of_memory(const at::Tensor& tensor) { return tensor.storage().unsafeGetStorageImpl(); }
// Optimizer::state() uses this key for a parameter.
inline void* key_in_state(const at::Tensor& parameter) { return parameter.unsafeGetTensorImpl(); }

// WeakTensor recognises a tensor without keeping its memory alive.
class WeakTensor {
 public:
  explicit WeakTensor(const at::Tensor& tensor = {}) : weak_(tensor.getIntrusivePtr()) {}
  // The result is undefined once the tensor is gone.
  at::Tensor lock() const { return at::Tensor(weak_.lock()); }
  bool is(const at::Tensor& tensor) const { return weak_._unsafe_get_target() == identity_of(tensor); }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> weak_;
};

// WeakMemory keeps the identity_of_memory() of a tensor from being reused, but not the memory itself.
using WeakMemory = c10::weak_intrusive_ptr<c10::StorageImpl>;
inline WeakMemory weak_memory_of(const at::Tensor& tensor) { return tensor.storage().getWeakStorageImpl(); }

// A version is autograd's count of writes. It misses our kernels' writes, and some of our copies must not count.
inline int64_t version_of(const at::Tensor& tensor) { return tensor._version(); }
inline void bump_version(const at::Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); }
inline at::Tensor unversioned(const at::Tensor& tensor) { return tensor.variable_data(); }

// A sole owner's memory may be overwritten, because no other tensor can see it.
bool is_sole_owner(const at::Tensor& tensor);

// Reading a tensor's metadata follows several pointers, so a loop over thousands of tensors mostly waits for cache
// misses. prefetch_impl() asks for the TensorImpl in advance, and prefetch_pointees() for what that points to.
inline void prefetch_impl(const at::Tensor& tensor) {
  const auto* start = static_cast<const char*>(identity_of(tensor));
  for (size_t offset = 0; offset < sizeof(c10::TensorImpl) + 63; offset += 64) __builtin_prefetch(start + offset);
}
inline void prefetch_pointees(const at::Tensor& tensor) {
  const c10::TensorImpl& parts = *tensor.unsafeGetTensorImpl();
  const auto* storage = reinterpret_cast<const char*>(parts.unsafe_storage().unsafeGetStorageImpl());
  __builtin_prefetch(storage);
  if (storage != nullptr) __builtin_prefetch(storage + sizeof(c10::StorageImpl) - 1);
  static_assert(sizeof(c10::VariableVersion) == sizeof(void*));
  const void* version = nullptr;
  std::memcpy(static_cast<void*>(&version), static_cast<const void*>(&parts.version_counter()), sizeof(version));
  __builtin_prefetch(version);
  const auto* autograd = reinterpret_cast<const char*>(parts.autograd_meta());
  __builtin_prefetch(autograd);
  if (autograd != nullptr) __builtin_prefetch(autograd + 63);
}

// Each stage runs this many iterations ahead of the next, which then follows a pointer that has had time to arrive.
inline constexpr size_t kPrefetchStage = 4;
inline constexpr size_t kPrefetchDistance = 4 * kPrefetchStage;

// `parameter_in(n)` returns the parameter that comes n iterations later. At least kPrefetchDistance more must follow.
template <class ParameterIn>
void prefetch_ahead(const ParameterIn& parameter_in) {
  prefetch_impl(parameter_in(4 * kPrefetchStage));
  prefetch_pointees(parameter_in(3 * kPrefetchStage));
  prefetch_impl(parameter_in(2 * kPrefetchStage).mutable_grad());
  prefetch_pointees(parameter_in(kPrefetchStage).mutable_grad());
}

// `parameter` is an element of `all`.
inline void prefetch_ahead(const at::Tensor& parameter, const Tensors& all) {
  const size_t index = &parameter - all.data();
  if (index + kPrefetchDistance < all.size())
    prefetch_ahead([&](size_t ahead) -> const at::Tensor& { return all[index + ahead]; });
}

// The public indices() and values() want the rows merged first, which changes the order in which they are added up.
inline at::Tensor unmerged_indices(const at::Tensor& sparse) { return sparse._indices(); }
inline at::Tensor unmerged_values(const at::Tensor& sparse) { return sparse._values(); }
// The result shares `indices` and `values`. Nothing is checked, so the host does not wait.
at::Tensor unchecked_sparse_tensor(const at::Tensor& indices, const at::Tensor& values, at::IntArrayRef sizes);
// Unlike LibTorch's public factories, the checked ones throw for indices that are out of range.
at::Tensor checked_sparse_tensor(const at::Tensor& indices, const at::Tensor& values, at::IntArrayRef sizes,
                                 bool merged = false);
at::Tensor checked_compressed_tensor(const at::Tensor& compressed, const at::Tensor& plain, const at::Tensor& values,
                                     at::IntArrayRef sizes, at::Layout layout);

// take_memory() frees a tensor's memory but keeps its storage, so that its views work again after give_memory(). Until
// then, reading any of them throws `why`. The public resize would leave them to read a null pointer.
void take_memory(const at::Tensor& tensor, const char* why);
void give_memory(const at::Tensor& tensor, const at::Tensor& bytes);

// The public forms of these functions are in c10_cuda, which a CPU build of LibTorch does not have.
at::Device current_cuda_device();
void set_current_device(at::Device device);
c10::Stream current_stream(at::Device device);
c10::Stream high_priority_stream(at::Device device);

// at::parallel_for is a template that runs on one thread unless its caller is built with LibTorch's own OpenMP.
void on_each_libtorch_thread(const std::function<void()>& work);
// An autocast kernel excludes its own key, so that the operators which it calls do not come back to it.
void without_dispatch_key(c10::DispatchKey key, const std::function<void()>& work);
// LibTorch leaves this dispatch key above autocast's unused, so it serves rules that also hold with autocast off. While
// the result below lives, the key is on for this thread and for threads that take over its state.
inline constexpr c10::DispatchKey kSpareDispatchKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
std::shared_ptr<void> with_spare_dispatch_key();
// While the result lives, each operator of this thread that may draw random numbers runs inside `around`, which has to
// be the same function in every call. A RecordFunction callback would slow every other operator down as well.
// `given` is the operator's argument `generator`, if the caller has passed one.
using AroundOperator = void (*)(const std::optional<at::Generator>& given, const std::function<void()>& run);
std::shared_ptr<void> wrap_random_operators(AroundOperator around);
// The backward of the operator that made `result` gets its gradient in fp32. A public hook may not change the type.
void give_backward_in_fp32(const at::Tensor& result);
// The result holds `values` but takes the place of `source`, which is not a leaf, in the graph. Autograd casts each of
// its gradients to `source`'s type before adding them up, which it would not do for a cast of `source`.
at::Tensor standing_in_for(const at::Tensor& source, const at::Tensor& values);
// `arguments` are those of aten::convolution. LibTorch has no public way to ask which back end it would choose.
bool convolves_in_onednn(c10::ArrayRef<c10::IValue> arguments);
// An optimizer has no other place for anything that is to live exactly as long as it does.
std::unique_ptr<torch::optim::OptimizerOptions>& defaults_of(torch::optim::Optimizer& optimizer);
// LibTorch gives its schedulers no way to be saved.
unsigned& step_count_of(torch::optim::LRScheduler& scheduler);
// LibTorch does not say which optimizer's rates a scheduler sets.
std::vector<double> rates_seen_by(const torch::optim::LRScheduler& scheduler);
// This checksum is the one that checkpoints of version 1 hold.
uint64_t crc64(uint64_t so_far, const void* data, size_t bytes);

// PlainMethod runs a TorchScript method operator by operator, as its Python source would, and runs the module's hooks
// around `forward`. The public call rewrites the graph after a few runs, which changes its results, and it keeps the
// autocast type of its first run.
struct PlainMethod {
  PlainMethod(const torch::jit::Module& module, const std::string& name);

  std::function<c10::IValue(std::vector<c10::IValue>)> run;
  bool opens_autocast = false;
};
// If tracing or freezing has fixed the mode of the module's own dropout or BatchNorm, this says whether it is training.
std::optional<bool> fixed_mode_of(const torch::jit::Module& module);

// GraphNode is a node of autograd's graph. Public tensor hooks see neither a whole node's work, nor the moment after a
// gradient has been accumulated.
struct GraphNode {
  std::string name() const;
  uint64_t number() const;                       // A thread numbers its nodes in the order in which it makes them.
  uint64_t thread() const;                       // This is that thread's at::RecordFunction::currentThreadId().
  const void* receiver_of(size_t output) const;  // The result is the `node` that gets this output, or null.
  std::optional<c10::Stream> stream() const;
  at::Tensor leaf() const;  // The result is defined only if the node accumulates a leaf's gradient.
  void before(std::function<void()> action) const;
  using Watcher = std::function<void(const Tensors& outputs, const Tensors& inputs)>;
  uintptr_t after(Watcher watcher) const;
  void forget(uintptr_t watcher) const;
  bool has_watchers() const;    // Only hooks that run after the node count.
  bool has_user_hooks() const;  // Only hooks on the node's leaf count.
  bool is_custom_function() const;
  bool leads_to(const std::unordered_set<const void*>& nodes) const;  // Only direct edges count.
  // A Diversion intercepts the gradient of a leaf's node, in the current backward pass, for as long as it lives.
  struct Diversion {
    using Hook = std::function<at::Tensor(const GraphNode& node, const at::Tensor& gradient)>;
    // This hook is given the gradient, and the node accumulates what the hook returns, if anything.
    Hook before_node;
    // If the program has hooks on the leaf, they are given what this hook returns, which may be of another type.
    Hook before_hooks = nullptr;
  };
  void divert(const std::shared_ptr<Diversion>& diversion) const;

  torch::autograd::Node* node;
  std::optional<size_t> reached_from = std::nullopt;  // This is an index into the list that holds the node.
};
// The nodes are listed breadth first, and are valid while `roots` live. The walk stops at the tensors in `ends`.
std::vector<GraphNode> graph_behind(const Tensors& roots, const Tensors& ends = {});
// This form leaves `roots` out of the list, unless one is behind another.
std::vector<GraphNode> graph_behind_nodes(const std::vector<GraphNode>& roots);
GraphNode node_of(const at::Tensor& result);
Tensors leaves_of(const std::vector<GraphNode>& graph);
uint64_t next_node_number();
// A hook calls this to run `action` once its backward pass has written all gradients, on the streams of the pass's
// caller. If the pass throws, the action is destroyed without being called.
void at_end_of_backward(std::function<void()> action);

// While the result lives, `on_gradient` is called when backward has written `parameter`'s gradient. The result is null
// if no graph leads to the parameter. A gradient that is written on another stream than the caller's is not announced,
// because it is safe to read only once backward has returned.
std::shared_ptr<void> when_gradient_arrives(const at::Tensor& parameter, std::function<void()> on_gradient);
// ThisPass describes the backward pass that is under way on this thread.
struct ThisPass {
  static int id();
  static size_t size();
  static std::optional<GraphNode> node();  // This node is running. There is none outside a backward pass.
  static std::vector<GraphNode> nodes();   // The list leaves out the root.
  static bool has(const GraphNode& node);
  static bool runs(const GraphNode& node);  // For example, autograd::grad() runs no leaf's node.
  static bool has_fp16();
  // A hook before a node calls this to run `action` early in each backward pass that the node starts.
  static void when_one_is_nested(std::function<void()> action);
};

// A LeafWatcher lives as long as its leaf. A public hook could reach the leaf's gradient only by owning the leaf that
// owns the hook, and a hook that is removed leaves a gap that every later pass goes through.
class LeafWatcher {
 public:
  virtual ~LeafWatcher() = default;
  // This is called just before backward adds to the leaf's gradient, unless the pass has diverted that gradient.
  virtual void before_sum(at::Tensor& sum, const at::Tensor& addend) = 0;
};
// A leaf has one watcher, which `make` creates at the first call.
std::shared_ptr<LeafWatcher> watcher_of(const at::Tensor& leaf, std::shared_ptr<LeafWatcher> (*make)());
// A leaf's hooks are off while the result lives, because autograd::grad() would run them on a part of the gradient.
std::shared_ptr<void> suspend_hooks(const at::Tensor& leaf);

}  // namespace ampguard::internal
