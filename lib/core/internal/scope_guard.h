// ScopeGuard runs an action when its scope ends, unless it is released first.
//
// Unlike c10::make_scope_exit, the action may throw. Putting state back means calling into CUDA, and after a
// device-side assert every such call fails. If an exception is already under way, it is the cause and is kept.
#pragma once

#include <c10/util/Exception.h>
#include <c10/util/Logging.h>

#include <exception>
#include <functional>
#include <utility>

namespace ampguard::internal {

// or_warn() turns an exception into a warning, for a place that must not throw.
inline void or_warn(const std::function<void()>& tidy_up) noexcept {
  try {
    tidy_up();
  } catch (const std::exception& error) {
    LOG(WARNING) << "ampguard: could not put the state back: " << c10::GetExceptionString(error);
  }
}

class ScopeGuard {
 public:
  explicit ScopeGuard(std::function<void()> action) : action_(std::move(action)) {}
  ScopeGuard(const ScopeGuard&) = delete;
  ScopeGuard& operator=(const ScopeGuard&) = delete;
  ~ScopeGuard() noexcept(false) {
    if (!action_) return;
    if (std::uncaught_exceptions() > exceptions_at_start_) {
      or_warn(action_);
    } else {
      action_();
    }
  }

  void release() { action_ = nullptr; }

 private:
  std::function<void()> action_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace ampguard::internal
