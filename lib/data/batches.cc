#include "ampguard/data/batches.h"

#include <set>

namespace ampguard::internal {

std::shared_ptr<void> take_loader(const void* loader) {
  thread_local std::set<const void*> in_use;
  TORCH_CHECK(
      in_use.insert(loader).second,
      "ampguard: a data loader is being gone through inside its own epoch, which would end that. Use a second loader.");
  return {nullptr, [loader](void* /*nothing*/) { in_use.erase(loader); }};
}

}  // namespace ampguard::internal
