// Finds the parameters that a window does not train, and why.
#pragma once

#include <torch/optim/optimizer.h>

#include "ampguard/diagnose/internal/replay_pass.h"

namespace ampguard::internal {

Trained trained_by(const torch::optim::Optimizer& optimizer, const torch::nn::Module& model);

class UntrainedSearch {
 public:
  UntrainedSearch(const torch::nn::Module& model, const Trained& optimizer) : model_(model), optimizer_(optimizer) {}

  // The pass has to have a trace. A parameter counts as trained if any pass reaches it.
  void add(const ReplayPass& pass);
  // The list is empty if no pass had a loss.
  std::vector<UntrainedParameter> found() const;

 private:
  const torch::nn::Module& model_;
  const Trained& optimizer_;
  bool has_seen_a_loss_ = false;
  std::unordered_set<const void*> read_;
  std::unordered_set<const void*> reached_;
  std::vector<std::string> unregistered_;
};

// Each reason gets a sentence, which begins with a space.
std::string sentences_on(const std::vector<UntrainedParameter>& untrained);

}  // namespace ampguard::internal
