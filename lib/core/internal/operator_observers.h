// Observers of the operators that the current thread runs. Each is active for as long as it lives.
#pragma once

#include <torch/nn/module.h>

#include <unordered_set>

#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/core/types.h"

namespace ampguard::internal {

// WriteWatch notices in-place operators, including those on data(), which no version counter sees.
class WriteWatch {
 public:
  using Storages = std::unordered_set<const void*>;

  // The identity_of_memory() of each dense tensor that is written is added to `written`.
  explicit WriteWatch(Storages& written);

 private:
  ScopeGuard observing_;
};

// BatchTracker follows which tensors are computed from a batch, to tell two kinds of growing buffer apart. A memory
// bank of rows has to shrink again when its batch is rolled back. A cache, such as a table of positions, has to stay,
// because the model may keep its length in a plain variable.
class BatchTracker {
 public:
  // The tracker does nothing if `model` has no buffer that could grow.
  explicit BatchTracker(torch::nn::Module& model);

  void track(const Tensors& batch);
  bool depends_on_batch(const at::Tensor& tensor) const;

 private:
  bool is_active_;
  WriteWatch::Storages from_batches_;
  ScopeGuard observing_;
};

}  // namespace ampguard::internal
