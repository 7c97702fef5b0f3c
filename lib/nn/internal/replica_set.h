// A ReplicaSet keeps DataParallel's replicas equal to their model, and connected to it for gradients.
#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <vector>

#include "ampguard/core/internal/operator_observers.h"
#include "ampguard/distributed/internal/buffer_rule_table.h"

namespace ampguard::internal {

class ReplicaSet {
 public:
  ReplicaSet(torch::nn::Module& model, const BufferRules& rules) : model_(model), rules_(model, rules) {}

  // Throws unless `module` has the model's structure and tensors of its own.
  void add(const std::shared_ptr<torch::nn::Module>& module, at::Device device);
  const torch::nn::Module& first() const { return *replicas_.front().module; }

  // Copies weights, buffers and modes into the first `count` replicas. No tensor is ever rebound: modules keep
  // handles of their own, such as an RNN's flat weights, and those have to stay the replica's parameters.
  void refresh(size_t count);

  // Brings back what the forward passes wrote to weights, as an Embedding with max_norm does. `written` has an entry
  // for each used replica. Throws, with nothing changed, if two replicas wrote different values to one element.
  void merge_weights(const std::vector<WriteWatch::Storages>& written);
  // Brings the buffers' changes back. `shares` has each used replica's share of the rows.
  void merge_buffers(const std::vector<double>& shares, const std::vector<WriteWatch::Storages>& written);

 private:
  struct ReplicaState {
    std::shared_ptr<torch::nn::Module> module;
    at::Device device;
    // These aliases reveal a set_data() on a buffer. The list is empty before the replica's first pass.
    Tensors buffers_as_given = {};
  };

  // A GradientEdge records a parameter as it was when autograd connected it to its copies in the first `replicas`.
  struct GradientEdge {
    at::Tensor parameter;
    int64_t version = -1;
    at::ScalarType type = at::ScalarType::Undefined;
    at::Device device = at::kCPU;
    bool requires_grad = false;
    size_t replicas = 0;
  };

  void check_options() const;
  void match_modes_and_types(const ReplicaState& state) const;

  torch::nn::Module& model_;
  BufferRuleTable rules_;
  std::vector<ReplicaState> replicas_;
  std::vector<GradientEdge> edges_;
  std::vector<std::string> options_when_built_;
};

}  // namespace ampguard::internal
