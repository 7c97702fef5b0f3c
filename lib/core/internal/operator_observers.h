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

class BatchTracker {
 public:
  // It follows nothing if `model` has no buffer that could grow.
  explicit BatchTracker(torch::nn::Module& model);

  void track(const Tensors& batch);
  bool depends_on_batch(const at::Tensor& tensor) const;

 private:
  std::unordered_set<const void*> from_batches_;  // the memory that holds what was computed from them
  std::optional<ScopeGuard> stop_following_;
};

}  // namespace ampguard::internal

// Notices the in-place operators that this thread runs in a scope, also those on data(), which no version counter sees.

#include <unordered_set>

namespace ampguard::internal {

class WriteWatch {
 public:
  using Storages = std::unordered_set<const void*>;

  // Adds the identity_of_memory() of each dense tensor that is written to `written`.
  explicit WriteWatch(Storages& written);
  ~WriteWatch();
  WriteWatch(const WriteWatch&) = delete;
  WriteWatch& operator=(const WriteWatch&) = delete;

 private:
  Storages* outer_;
  uint64_t callback_;
};

}  // namespace ampguard::internal
