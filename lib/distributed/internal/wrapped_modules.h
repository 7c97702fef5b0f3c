// Gathers wrapped modules for forward and backward, and reduces their gradients as soon as they are complete.
// Each collective is asked for through Requests.
#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/distributed/internal/coordinator.h"
#include "ampguard/distributed/internal/shards.h"

namespace torch::nn {
class Module;
}

namespace ampguard::internal {

class WrappedModules {
 public:
  // Hollows the modules out. A parameter whose memory is also used outside its module, as a tied one's is, stays whole.
  static std::shared_ptr<WrappedModules> wrap(std::shared_ptr<Shards> shards, torch::nn::Module& model,
                                              const std::vector<torch::nn::Module*>& modules);
  ~WrappedModules() = default;
  WrappedModules(const WrappedModules&) = delete;
  WrappedModules& operator=(const WrappedModules&) = delete;

  // The units that `module` needs, in whichever WrappedModules, stay whole for as long as the results live.
  static std::vector<std::shared_ptr<void>> hold_all_of(const torch::nn::Module& module);

  bool owns(const at::Tensor& parameter) const { return unit_of_.contains(identity_of(parameter)); }

  void begin_pass();
  // Throws if the pass has written to a gathered parameter, which the next gather would undo.
  void refuse_writes();
  void serve(const Coordinator::Request& request, bool is_mine);
  // `count` weighs the gradients. Without `reduce_early` they stay where they are until reduce_gradients().
  void before_backward(const at::Tensor& loss, double count, bool reduce_early);
  void reduce_gradients();
  // In place of that, for a batch whose gradients are dropped.
  void end_backward();
  // Once the Requests have ended their pass.
  void end_pass() { in_pass_ = false; }

  // Collective. This rank's shard of each sum of gradients since forget_sums(), or undefined if no rank gave any.
  Tensors sums_for(const Tensors& parameters) const;
  void forget_sums();

 private:
  using Operation = Coordinator::Operation;

  struct Unit {
    Tensors parameters;
    int64_t holds = 0;
    int64_t awaited_gradients = 0;
    bool whole = false;
    int64_t versions = 0;  // the sum of its parameters' counts of writes, when it was last gathered or looked at
  };

  // The autograd nodes that were made under one guard.
  struct Use {
    size_t unit;
    uint64_t first_node;
    uint64_t end_node;

    bool covers(uint64_t node) const { return node >= first_node && node < end_node; }
  };

  explicit WrappedModules(std::shared_ptr<Shards> shards) : shards_(std::move(shards)) {}

  void ask(Operation want, size_t unit);
  void unshard(size_t unit);
  void reduce(size_t unit, bool contribute);
  void let_go(size_t unit, uint64_t first_node);
  void reshard_unless_held(size_t unit);
  void enter_node(uint64_t node);

  std::shared_ptr<Shards> shards_;
  std::vector<Unit> units_;
  std::unordered_map<const void*, size_t> unit_of_;

  std::recursive_mutex mutex_;
  bool in_pass_ = false;
  bool was_written_ = false;
  std::vector<Use> uses_;
  std::shared_ptr<void> backward_;  // the hooks on a graph work for as long as this lives
  std::vector<std::shared_ptr<void>> gradient_hooks_;
  int64_t running_nodes_ = 0;
  double count_ = 0;
  std::unordered_map<const void*, at::Tensor> reduced_;
  std::unordered_set<const void*> given_;  // those to which this rank has added
};

}  // namespace ampguard::internal
