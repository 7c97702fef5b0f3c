// Notices the in-place operators that this thread runs in a scope, also those on data(), which no version counter sees.
#pragma once

#include <unordered_set>

#include "ampguard/core/types.h"

namespace ampguard::internal {

class WriteWatch {
 public:
  using Memories = std::unordered_set<const void*>;

  // Adds the identity_of_memory() of each dense tensor that is written to `written`.
  explicit WriteWatch(Memories& written);
  ~WriteWatch();
  WriteWatch(const WriteWatch&) = delete;
  WriteWatch& operator=(const WriteWatch&) = delete;

 private:
  Memories* outer_;
  uint64_t callback_;
};

}  // namespace ampguard::internal
