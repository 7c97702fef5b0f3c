// What is trained on which ranks, and how it is split between them. TrainerOptions explains the options of the same
// names.
#pragma once

#include "ampguard/distributed/internal/buffer_rule_table.h"
#include "ampguard/optim/internal/optimizer_adapter.h"

namespace ampguard::internal {

struct ParallelPlan {
  Tensors parameters() const { return parameters_of(adapter->optimizer()); }

  torch::nn::Module& model;
  OptimizerAdapter* adapter;
  const BufferRuleTable& buffer_rules;
  ControlPlane& control_plane;
  at::Device device;
  std::shared_ptr<Ranks> ranks;  // It is null in one process.
  bool sharded;
  std::vector<torch::nn::Module*> wrapped;
  int64_t bucket_bytes;
  bool shares_statistics;  // The model has a SyncBatchNorm.
};

}  // namespace ampguard::internal
