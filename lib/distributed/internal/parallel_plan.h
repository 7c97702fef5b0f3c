// What is trained on which ranks, and how it is split between them. TrainerOptions explains the options of the same
// names.
#pragma once

#include "ampguard/buffers/internal/rule_book.h"
#include "ampguard/optim/internal/stepper.h"

namespace ampguard::internal {

struct ParallelPlan {
  Tensors parameters() const { return parameters_of(stepper->optimizer()); }

  torch::nn::Module& model;
  Stepper* stepper;
  const RuleBook& buffer_rules;
  Meetings& meetings;
  at::Device device;
  std::shared_ptr<Ranks> ranks;  // It is null in one process.
  bool sharded;
  std::vector<torch::nn::Module*> wrapped;
  int64_t bucket_bytes;
  bool shares_statistics;  // The model has a SyncBatchNorm.
};

}  // namespace ampguard::internal
