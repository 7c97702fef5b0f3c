// Keeps a replica equal to its model, and connected to it for gradients.
#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <vector>

#include "ampguard/base/types.h"

namespace ampguard::internal {

class ReplicaSet {
 public:
  explicit ReplicaSet(torch::nn::Module& model) : model_(model) {}

  // Throws unless `module` has the model's structure and tensors of its own.
  void add(const std::shared_ptr<torch::nn::Module>& module, at::Device device);

  // Copies weights, buffers and modes into the first `count` replicas. No tensor is ever rebound: modules keep
  // handles of their own, such as an RNN's flat weights, and those have to stay the replica's parameters.
  void refresh(size_t count);

  // Brings the buffers' changes back. `shares` has each used replica's share of the rows.
  void merge_buffers(const std::vector<double>& shares);

 private:
  struct Member {
    std::shared_ptr<torch::nn::Module> module;
    at::Device device;
  };

  // A model's parameter as it was when the replicas' copies were connected to it.
  struct Link {
    at::Tensor parameter;
    int64_t version = -1;
    at::ScalarType type = at::ScalarType::Undefined;
    at::Device device = at::kCPU;
    bool tracked = false;
    size_t replicas = 0;
  };

  void match_modes_and_types(const Member& member) const;

  torch::nn::Module& model_;
  std::vector<Member> members_;
  std::vector<Link> links_;
};

}  // namespace ampguard::internal
