// This object counts what LibTorch's allocators hand to this thread, and take back, for as long as it lives. CPU memory
// that is older than the object is not counted when it is freed.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <algorithm>
#include <mutex>

namespace ampguard::testing {

class TensorMemory {
 public:
  int64_t held() const { return count_->held; }
  int64_t handed_out() const { return count_->handed_out; }
  // The result is the most that was held since the last call.
  int64_t take_peak() const { return std::exchange(count_->peak, count_->held); }

 private:
  struct Count : c10::MemoryReportingInfoBase {
    void reportMemoryUsage(void* /*memory*/, int64_t size, size_t /*total*/, size_t /*reserved*/,
                           c10::Device /*device*/) override {
      const std::scoped_lock lock(mutex);
      held += size;
      handed_out += std::max<int64_t>(size, 0);
      peak = std::max(peak, held);
    }
    bool memoryProfilingEnabled() const override { return true; }

    std::mutex mutex;
    int64_t held = 0;
    int64_t handed_out = 0;
    int64_t peak = 0;
  };

  std::shared_ptr<Count> count_ = std::make_shared<Count>();
  c10::DebugInfoGuard counting_{c10::DebugInfoKind::PROFILER_STATE, count_};
};

}  // namespace ampguard::testing
