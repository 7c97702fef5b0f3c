// Saves which parameters are frozen and which modules are in eval mode. A load brings back only the flags that have
// changed since training began. The others stay as the loading program has set them.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <set>

#include "ampguard/optim/internal/optimizer_adapter.h"

namespace ampguard::internal {

class ModelFlags final : public Part {
 public:
  // If `optimizer` is not null, its parameters outside the model are covered too.
  ModelFlags(torch::nn::Module& model, const torch::optim::Optimizer* optimizer)
      : model_(model), optimizer_(optimizer) {
    record_initial_flags();
  }

  // Takes the current flags for the initial ones, unless training has begun already. Until this call, the initial flags
  // are those at construction.
  void begin_training();
  // A loop of the program's own never calls begin_training(), so the first steps of its optimizers show where training
  // began. The adapters have to outlive the next save() or check().
  void set_optimizers(std::vector<OptimizerAdapter*> adapters) { adapters_ = std::move(adapters); }

  void save(const StateWriter& out) override;
  Restore check(const StateReader& in) override;

  using Flags = torch::OrderedDict<std::string, bool>;

 private:
  void record_initial_flags();
  NamedTensors parameters() const;
  Flags frozen() const;
  Flags training() const;
  Flags frozen_at_start(const Flags& noted) const;

  torch::nn::Module& model_;
  const torch::optim::Optimizer* optimizer_;
  Flags initially_frozen_;
  Flags initially_training_;
  std::vector<OptimizerAdapter*> adapters_;
  bool has_begun_ = false;
};

// Returns the parameters that the saved flags give as frozen both at the run's start and at the save.
std::set<std::string> frozen_all_along(const StateReader& in);

}  // namespace ampguard::internal
