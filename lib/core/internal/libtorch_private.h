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

// Keys for maps. The public is_same() and is_alias_of() only compare two tensors.
inline const void* identity_of(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }
inline void* key_in_state(const at::Tensor& parameter) { return parameter.unsafeGetTensorImpl(); }  // an optimizer's
inline const void* identity_of_memory(const at::Tensor& tensor) { return tensor.storage().unsafeGetStorageImpl(); }

// Knows a tensor again without keeping its memory.
class WeakTensor {
 public:
  explicit WeakTensor(const at::Tensor& tensor = {}) : weak_(tensor.getIntrusivePtr()) {}
  // Undefined once the tensor is gone.
  at::Tensor lock() const { return at::Tensor(weak_.lock()); }
  bool is(const at::Tensor& tensor) const { return weak_._unsafe_get_target() == identity_of(tensor); }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> weak_;
};

// Autograd's count of writes. Our kernels write behind its back, and some of our copies must not count as writes.
inline int64_t version_of(const at::Tensor& tensor) { return tensor._version(); }
inline void bump_version(const at::Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); }
inline at::Tensor unversioned(const at::Tensor& tensor) { return tensor.variable_data(); }

// Whether nothing else can see the tensor's memory, so that it may be overwritten.
bool is_sole_owner(const at::Tensor& tensor);

// A look at a tensor follows pointers to several places, which are rarely in the cache. For a loop over thousands of
// tensors, these ask for them ahead: the first for the tensor's own description, the second for what that points to.
inline void prefetch_description(const at::Tensor& tensor) {
  const auto* start = static_cast<const char*>(identity_of(tensor));
  for (size_t offset = 0; offset < sizeof(c10::TensorImpl) + 63; offset += 64) __builtin_prefetch(start + offset);
}
inline void prefetch_parts(const at::Tensor& tensor) {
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

// The public indices() and values() want the rows merged first, which changes the order in which they are added up.
inline at::Tensor unmerged_indices(const at::Tensor& sparse) { return sparse._indices(); }
inline at::Tensor unmerged_values(const at::Tensor& sparse) { return sparse._values(); }
// Over those very tensors, with no check and so with no wait.
at::Tensor unchecked_sparse_tensor(const at::Tensor& indices, const at::Tensor& values, at::IntArrayRef sizes);
// Unlike at::sparse_coo_tensor(), it throws for indices that are out of range.
at::Tensor checked_sparse_tensor(const at::Tensor& indices, const at::Tensor& values, at::IntArrayRef sizes,
                                 bool merged = false);
at::Tensor checked_compressed_tensor(const at::Tensor& compressed, const at::Tensor& plain, const at::Tensor& values,
                                     at::IntArrayRef sizes, at::Layout layout);

// Frees a tensor's memory but keeps its storage, so that its views work again after give_memory(). Until then,
// reading any of them throws `why`. The public resize would leave them to read a null pointer.
void take_memory(const at::Tensor& tensor, const char* why);
void give_memory(const at::Tensor& tensor, const at::Tensor& bytes);

// The public forms of these are in c10_cuda, which a CPU build of LibTorch does not have.
at::Device current_cuda_device();
void set_current_device(at::Device device);
c10::Stream current_stream(at::Device device);
c10::Stream high_priority_stream(at::Device device);

// at::parallel_for is a template that runs on one thread unless its caller is built with LibTorch's own OpenMP.
void on_each_libtorch_thread(const std::function<void()>& work);
// What a kernel for autocast has to do, so that the operators which it calls do not come back to it.
void without_dispatch_key(c10::DispatchKey key, const std::function<void()>& work);
// A dispatch key above autocast's that LibTorch leaves unused, for rules that have to hold with autocast off too. It is
// on for this thread, and for those that take over its state, for as long as the result lives.
inline constexpr c10::DispatchKey kSpareDispatchKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
std::shared_ptr<void> with_spare_dispatch_key();
// While the result lives, each operator of this thread that may draw random numbers runs inside `around`, which has to
// be the same function in every call. A RecordFunction callback could do that too, but it would slow every other
// operator.
using AroundOperator = void (*)(const std::function<void()>& run);
std::shared_ptr<void> wrap_random_operators(AroundOperator around);
// The backward of the operator that made `result` gets its gradient in fp32. A public hook may not change the type.
void give_backward_in_fp32(const at::Tensor& result);
// `values`, in the graph's place of `source`, which is not a leaf. Autograd casts each gradient for it to `source`'s
// type before it adds them up, which it would not do for a cast of `source`.
at::Tensor standing_in_for(const at::Tensor& source, const at::Tensor& values);
// Whether LibTorch would give this call of aten::convolution to oneDNN.
bool convolves_in_onednn(c10::ArrayRef<c10::IValue> arguments);
// An optimizer has no other place for anything that is to live exactly as long as it does.
std::unique_ptr<torch::optim::OptimizerOptions>& defaults_of(torch::optim::Optimizer& optimizer);
// LibTorch gives its schedulers no way to be saved.
unsigned& step_count_of(torch::optim::LRScheduler& scheduler);
// Nor does it say whose rates a scheduler sets.
std::vector<double> rates_seen_by(const torch::optim::LRScheduler& scheduler);
// Checkpoints of version 1 were written with it.
uint64_t crc64(uint64_t so_far, const void* data, size_t bytes);

// A TorchScript method that runs operator by operator, as the Python that it was made from does, and for `forward` with
// the module's hooks. The public call rewrites the graph after a few runs, which changes its results, and keeps the
// autocast type of its first run.
struct PlainMethod {
  PlainMethod(const torch::jit::Module& module, const std::string& name);

  std::function<c10::IValue(std::vector<c10::IValue>)> run;
  bool opens_autocast = false;
};
// Whether the module's own dropout or BatchNorm is training, if tracing or freezing has made that a constant.
std::optional<bool> fixed_mode_of(const torch::jit::Module& module);

// Tensors have public hooks, but they do not see a whole node's work, nor the moment after a gradient is added up.
struct GraphNode {
  std::string name() const;
  uint64_t number() const;  // counts up as a thread makes nodes
  std::optional<c10::Stream> stream() const;
  at::Tensor leaf() const;  // defined if the node adds to this tensor's gradient
  void before(std::function<void()> action) const;
  using Watcher = std::function<void(const Tensors& outputs, const Tensors& inputs)>;
  uintptr_t after(Watcher watcher) const;
  void forget(uintptr_t watcher) const;
  bool has_watchers() const;    // that run after it
  bool has_user_hooks() const;  // on its leaf
  bool is_custom_function() const;
  bool leads_to(const std::unordered_set<const void*>& nodes) const;  // by one edge
  // For a leaf's node, in the backward pass that is under way, and for as long as `diversion` lives.
  struct Diversion {
    using Hook = std::function<at::Tensor(const GraphNode& node, const at::Tensor& gradient)>;
    // It is given the gradient, and the node adds what it returns, if anything.
    Hook before_node;
    // If the program has hooks on the leaf, they are given what this returns, which may be of another type.
    Hook before_hooks = nullptr;
  };
  void divert(const std::shared_ptr<Diversion>& diversion) const;

  torch::autograd::Node* node;
  std::optional<size_t> reached_from;
};
// Breadth first, and valid while `roots` live. It leaves out how the tensors in `ends` were computed.
std::vector<GraphNode> graph_behind(const Tensors& roots, const Tensors& ends = {});
// Likewise, without `roots` unless one is behind another.
std::vector<GraphNode> graph_behind_nodes(const std::vector<GraphNode>& roots);
GraphNode node_of(const at::Tensor& result);
Tensors leaves_of(const std::vector<GraphNode>& graph);
uint64_t next_node_number();
// From a hook: has `action` called once all gradients of that backward pass are written, on its caller's streams. If
// the pass throws, the action is destroyed without a call.
void at_end_of_backward(std::function<void()> action);

// Has `on_gradient` called when backward has written `parameter`'s gradient, for as long as the result lives. Null
// if no graph leads to the parameter. A gradient that is written on another stream than the caller's is not
// announced, because it is safe to read only once backward has returned.
std::shared_ptr<void> when_gradient_arrives(const at::Tensor& parameter, std::function<void()> on_gradient);
// These are about the backward pass that is under way on this thread.
struct ThisPass {
  static int id();
  static size_t size();
  static std::vector<GraphNode> nodes();  // all but its root
  static bool has(const GraphNode& node);
  static bool runs(const GraphNode& node);  // autograd::grad() runs no leaf's node
  static bool has_fp16();
  // From a hook before a node: has `action` called early in each pass that this node starts.
  static void when_one_is_nested(std::function<void()> action);
};

// Something that lives as long as a leaf does. A public hook could reach the leaf's gradient only by owning the leaf
// that owns the hook, and one that is removed leaves a gap that every later pass goes through.
class LeafWatcher {
 public:
  virtual ~LeafWatcher() = default;
  // Just before backward adds to the leaf's gradient, unless that pass has diverted it.
  virtual void before_sum(at::Tensor& sum, const at::Tensor& addend) = 0;
};
// A leaf has one, which `make` makes at the first call.
std::shared_ptr<LeafWatcher> watcher_of(const at::Tensor& leaf, std::shared_ptr<LeafWatcher> (*make)());
// Takes the hooks off a leaf for as long as the result lives. autograd::grad() runs them, on a part of the gradient.
std::shared_ptr<void> suspend_hooks(const at::Tensor& leaf);

}  // namespace ampguard::internal

// For a loop over thousands of parameters and their gradients, in which most of the time would go into cache misses.

namespace ampguard::internal {

// How far ahead each stage is of the next. It follows a pointer that the one before has had time to fetch.
inline constexpr size_t kPrefetchStage = 4;
inline constexpr size_t kPrefetchDistance = 4 * kPrefetchStage;

// `parameter_in` gives the parameter that comes so many turns later. Call it only if kPrefetchDistance more are to
// come.
template <class ParameterIn>
void prefetch_ahead(const ParameterIn& parameter_in) {
  prefetch_description(parameter_in(4 * kPrefetchStage));
  prefetch_parts(parameter_in(3 * kPrefetchStage));
  prefetch_description(parameter_in(2 * kPrefetchStage).mutable_grad());
  prefetch_parts(parameter_in(kPrefetchStage).mutable_grad());
}

// `parameter` is an element of `all`.
inline void prefetch_ahead(const at::Tensor& parameter, const Tensors& all) {
  const size_t index = &parameter - all.data();
  if (index + kPrefetchDistance < all.size())
    prefetch_ahead([&](size_t turns) -> const at::Tensor& { return all[index + turns]; });
}

}  // namespace ampguard::internal
