// A tensor's values on their way to the host, which need not wait for them.
#pragma once

#include <c10/core/Event.h>

#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/pinned_memory.h"

namespace ampguard::internal {

class HostCopy {
 public:
  explicit HostCopy(const at::Tensor& values) : on_host_(values) {
    if (!values.is_cuda()) return;
    on_host_ = empty_pinned(values.sizes(), values.scalar_type());
    on_host_.copy_(values, /*non_blocking=*/true);
    arrival_.emplace(at::kCUDA).record(current_stream(values.device()));
  }

  bool has_arrived() const { return !arrival_ || arrival_->query(); }
  const at::Tensor& wait() const {
    if (arrival_ && !arrival_->query()) arrival_->synchronize();
    return on_host_;
  }

 private:
  at::Tensor on_host_;
  std::optional<c10::Event> arrival_;
};

}  // namespace ampguard::internal
