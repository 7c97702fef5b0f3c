// WrappedModules is the library's FSDP. It unshards each wrapped module, or "unit", for forward and backward, and
// reduces its gradients as soon as they are complete. It requests each collective through the Coordinator.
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
  // wrap() reshards the modules' parameters, except tied ones and others whose memory is used outside their module.
  static std::shared_ptr<WrappedModules> wrap(std::shared_ptr<Shards> shards, torch::nn::Module& model,
                                              const std::vector<torch::nn::Module*>& modules);

  // The units that `module` needs, in whichever WrappedModules, stay unsharded for as long as the results live.
  static std::vector<std::shared_ptr<void>> hold_all_of(const torch::nn::Module& module);

  bool owns(const at::Tensor& parameter) const { return unit_of_.contains(identity_of(parameter)); }

  void begin_pass();
  // refuse_writes() throws if the pass has written to a gathered parameter, which the next gather would undo.
  void refuse_writes();
  void serve(const Coordinator::Request& asked, bool is_mine);
  // `count` weighs the gradients. Without `reduce_early` they stay where they are until reduce_gradients().
  void before_backward(const at::Tensor& loss, double count, bool reduce_early);
  void reduce_gradients();
  // end_backward() takes the place of reduce_gradients() for a batch whose gradients are dropped.
  void end_backward();
  // end_pass() has to follow Coordinator::end_pass().
  void end_pass() { in_pass_ = false; }

  // This collective returns this rank's shard of each sum since forget_sums(). A sum with no gradient is undefined.
  Tensors sums_for(const Tensors& parameters) const;
  void forget_sums();

 private:
  using Operation = Coordinator::Operation;

  struct Unit {
    Tensors parameters;
    int64_t holds = 0;
    int64_t awaited_gradients = 0;
    bool is_unsharded = false;
    int64_t versions = 0;  // This is the sum of the parameters' versions at the last gather or start of a pass.
  };

  // A Use is the range of autograd nodes that were made under one Gathered guard.
  struct Use {
    size_t unit;
    uint64_t first_node;
    uint64_t end_node;

    bool covers(uint64_t node) const { return node >= first_node && node < end_node; }
  };

  explicit WrappedModules(std::shared_ptr<Shards> shards) : shards_(std::move(shards)) {}

  void request(Operation operation, size_t unit);
  void unshard(size_t unit);
  void reduce(size_t unit, bool contribute);
  void release(size_t unit, uint64_t first_node);
  void reshard_unless_held(size_t unit);
  void enter_node(uint64_t node);

  std::shared_ptr<Shards> shards_;
  std::vector<Unit> units_;
  std::unordered_map<const void*, size_t> unit_of_;

  std::recursive_mutex mutex_;
  bool in_pass_ = false;
  bool was_written_ = false;
  std::vector<Use> uses_;
  std::shared_ptr<void> backward_;  // The hooks on a graph work for as long as this token lives.
  std::vector<std::shared_ptr<void>> gradient_hooks_;
  int64_t running_nodes_ = 0;
  double count_ = 0;
  std::unordered_map<const void*, at::Tensor> reduced_;
  std::unordered_set<const void*> given_;  // This rank has added a gradient for these parameters.
};

}  // namespace ampguard::internal
