#include "ampguard/amp/internal/advisor.h"

namespace ampguard::internal {

void Advisor::advise(std::string_view message) {
  const std::scoped_lock lock(autograd_threads_);
  if (!given_.insert(message).second) return;
  TORCH_WARN("ampguard: ", message);
}

void Advisor::advise_if(const at::Tensor& condition, std::string_view message) {
  const std::scoped_lock lock(autograd_threads_);
  if (given_.contains(message)) return;
  pending_.push_back({.condition = HostCopy(condition), .message = message});
}

void Advisor::catch_up() {
  const std::scoped_lock lock(autograd_threads_);
  while (!pending_.empty() && pending_.front().condition.has_arrived()) {
    const Pending arrived = std::move(pending_.front());
    pending_.pop_front();
    if (*arrived.condition.wait().const_data_ptr<bool>()) advise(arrived.message);
  }
}

}  // namespace ampguard::internal
