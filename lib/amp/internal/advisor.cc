#include "ampguard/amp/internal/advisor.h"

#include <ATen/ops/empty.h>

#include "ampguard/base/internal/libtorch_private.h"

namespace ampguard::internal {

void Advisor::advise(std::string_view message) {
  const std::scoped_lock lock(autograd_threads_);
  if (!given_.insert(message).second) return;
  TORCH_WARN("ampguard: ", message);
}

void Advisor::advise_if(const at::Tensor& condition, std::string_view message) {
  const std::scoped_lock lock(autograd_threads_);
  if (given_.contains(message)) return;
  Pending pending{.on_host = condition, .arrival = std::nullopt, .message = message};
  if (condition.is_cuda()) {
    pending.on_host = at::empty(condition.sizes(), at::dtype(at::kBool).pinned_memory(true));
    pending.on_host.copy_(condition, /*non_blocking=*/true);
    pending.arrival.emplace(at::kCUDA).record(current_stream(condition.device()));
  }
  pending_.push_back(std::move(pending));
}

void Advisor::catch_up() {
  const std::scoped_lock lock(autograd_threads_);
  while (!pending_.empty()) {
    if (const std::optional<c10::Event>& arrival = pending_.front().arrival; arrival && !arrival->query()) return;
    const Pending arrived = std::move(pending_.front());
    pending_.pop_front();
    if (*arrived.on_host.const_data_ptr<bool>()) advise(arrived.message);
  }
}

}  // namespace ampguard::internal
