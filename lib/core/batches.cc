#include "ampguard/core/batches.h"

#include <set>

#include "ampguard/core/internal/scope_guard.h"

namespace ampguard {

void Batches::for_each_in_epoch(int64_t epoch, const Visitor& visit) const {
  std::optional<internal::ScopeGuard> put_back;
  if (place_ != nullptr)
    put_back.emplace([this, before = internal::copy_of_state(*place_)] { place_->load_state_dict(before); });
  seek_ ? seek_(epoch, 0, visit) : source_(visit);
}

int64_t internal::rows_of(const Batch& batch) {
  for (const at::Tensor& tensor : batch) {
    if (tensor.defined() && tensor.dim() > 0) return tensor.size(0);
  }
  return 0;
}

std::shared_ptr<void> internal::take_loader(const void* loader) {
  thread_local std::set<const void*> in_use;
  TORCH_CHECK(
      in_use.insert(loader).second,
      "ampguard: a data loader is being gone through inside its own epoch, which would end that. Use a second loader.");
  return {nullptr, [loader](void* /*nothing*/) { in_use.erase(loader); }};
}

}  // namespace ampguard
