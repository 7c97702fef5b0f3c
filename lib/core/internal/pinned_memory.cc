#include "ampguard/core/internal/pinned_memory.h"

#include <ATen/ops/empty.h>

#include "ampguard/core/internal/scope_guard.h"

namespace ampguard::internal {

// LibTorch records an event when it frees pinned memory that a copy has used. After a device-side assert that throws,
// which in a tensor's destructor ends the process. The assert is not lost, because every later call reports it too.
at::Tensor empty_pinned(at::IntArrayRef sizes, at::ScalarType type) {
  at::Tensor pinned = at::empty(sizes, at::dtype(type).pinned_memory(true));
  c10::DataPtr& memory = pinned.storage().mutable_data_ptr();
  static const c10::DeleterFnPtr libtorchs = memory.get_deleter();
  const c10::DeleterFnPtr ours = [](void* block) { or_warn([block] { libtorchs(block); }); };
  std::ignore = memory.compare_exchange_deleter(libtorchs, ours);
  return pinned;
}

}  // namespace ampguard::internal
