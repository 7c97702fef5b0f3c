// Says that the caller of a forward pass looks at BatchNorm's statistics afterwards and puts them back itself, so that
// an Autocast inside has to leave an overflow there to be seen.
//
//   const RollbackScope scope;
//   if (!forward(batch) || !before.still_finite()) before.restore();
#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

namespace ampguard::internal {

class RollbackScope {
 public:
  static bool is_open() {
    return dynamic_cast<Mark*>(c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::TEST_INFO)) != nullptr;
  }

 private:
  // Unlike a thread_local, debug info reaches the threads of replicas and of autograd.
  struct Mark final : c10::DebugInfoBase {};
  c10::DebugInfoGuard guard_{c10::DebugInfoKind::TEST_INFO, std::make_shared<Mark>()};
};

}  // namespace ampguard::internal
