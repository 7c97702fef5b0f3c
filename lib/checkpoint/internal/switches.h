// Which parameters are frozen, and which modules are in eval mode. Only what has changed since the run began is the
// run's state. The rest is up to the program that loads it.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include "ampguard/optim/internal/optimizer_adapter.h"

namespace ampguard::internal {

class Switches final : public Part {
 public:
  // `optimizer` may be null. Otherwise its parameters outside the model count too.
  Switches(torch::nn::Module& model, const torch::optim::Optimizer* optimizer) : model_(model), optimizer_(optimizer) {
    note();
  }

  // The switches as they are now are the program's, unless the run has begun already. Otherwise those are that it had
  // when this was made.
  void begin_run();
  // A loop of the program's own shows where its run began only by the first steps of these, which outlive the next
  // call.
  void consult(std::vector<OptimizerAdapter*> adapters) { adapters_ = std::move(adapters); }

  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

  using Flags = torch::OrderedDict<std::string, bool>;

 private:
  void note();
  NamedTensors parameters() const;
  Flags frozen() const;
  Flags training() const;
  Flags frozen_at_start(const Flags& noted) const;

  torch::nn::Module& model_;
  const torch::optim::Optimizer* optimizer_;
  Flags frozen_at_first_;
  Flags training_at_first_;
  std::vector<OptimizerAdapter*> adapters_;
  bool has_begun_ = false;
};

}  // namespace ampguard::internal
