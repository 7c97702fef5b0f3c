// Follows which tensors this thread computes from a batch, for as long as it lives.
//
// That tells two kinds of growing buffer apart. A bank of rows has to be shrunk again when a batch is taken back. A
// cache, such as a table of positions, has to stay, because the model may keep its length in a plain variable.
#pragma once

#include <torch/nn/module.h>

#include <optional>
#include <unordered_set>

#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/core/types.h"

namespace ampguard::internal {

class BatchFlow {
 public:
  // It follows nothing if `model` has no buffer that could grow.
  explicit BatchFlow(torch::nn::Module& model);

  void follow(const Tensors& batch);
  bool has_reached(const at::Tensor& tensor) const;

 private:
  std::unordered_set<const void*> from_batches_;  // the memory that holds what was computed from them
  std::optional<ScopeGuard> stop_following_;
};

}  // namespace ampguard::internal
