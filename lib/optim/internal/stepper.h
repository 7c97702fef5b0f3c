// What the scaler and the Trainer ask of an optimizer, whether it is one of ours or one of torch::optim's.
#pragma once

#include "ampguard/base/internal/parameters.h"
#include "ampguard/ranks/internal/wrapped_modules.h"
#include "ampguard/step/internal/transaction.h"

namespace ampguard::internal {

// Held by the optimizer, not by the Trainer: its state and the wrapped modules stay sharded after that is gone.
struct Sharding {
  std::shared_ptr<Shards> shards = std::make_shared<Shards>();
  std::vector<torch::nn::Module*> modules = {};
  std::shared_ptr<WrappedModules> wrapped = nullptr;
};

class Stepper {
 public:
  explicit Stepper(torch::optim::Optimizer& optimizer) : optimizer_(optimizer) {}
  virtual ~Stepper() = default;

  torch::optim::Optimizer& optimizer() const { return optimizer_; }
  // One for each of parameters_of(optimizer()).
  virtual Names names() = 0;
  // Only ours can unscale as they step, and be sharded.
  virtual bool is_fused() const = 0;
  virtual SharedVerdict step(const Scaling& scaling) = 0;

  // The parameters that an average of the run is over.
  virtual NamedTensors averaged_parameters(const torch::nn::Module& model) = 0;
  // This rank's piece of each, in fp32 or wider, and the way back from such pieces, which is collective.
  virtual NamedTensors own_weights(const torch::nn::Module& model) = 0;
  virtual void load_own_weights(const torch::nn::Module& model, const NamedTensors& own) = 0;

  // Collective if it is sharded. A rank that does not `keep` the arrays only helps the others to join them.
  virtual NamedTensors state_dict(bool keep) = 0;
  // Throws, with nothing changed, if `state` is not that of such an optimizer.
  virtual void load_state_dict(const NamedTensors& state) = 0;
  // The settings on which ranks have to agree, a line each.
  virtual void describe(std::ostream& out) const = 0;

  virtual void shard(Sharding sharding) { sharding_ = std::move(sharding); }
  const Sharding& sharding() const { return sharding_; }
  Shards& shards() const { return *sharding_.shards; }
  // Until it is called with null, each step's verdict is shared with these ranks.
  virtual void decide_with(Collectives* /*ranks*/) {}

 private:
  torch::optim::Optimizer& optimizer_;
  Sharding sharding_;
};

// The name of a parameter that was given none.
inline std::string positional_name(size_t group, size_t index) { return c10::str("group", group, ".parameter", index); }

}  // namespace ampguard::internal
