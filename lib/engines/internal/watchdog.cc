#include "ampguard/engines/internal/watchdog.h"

#include <condition_variable>

namespace ampguard::internal {

Watchdog::Watchdog(Seconds timeout, std::function<void(const std::string&)> end_job, std::function<void()> inspect)
    : end_job_(std::move(end_job)),
      inspect_(std::move(inspect)),
      timeout_(timeout),
      thread_([this](const std::stop_token& stop) { patrol(stop); }) {}

std::shared_ptr<void> Watchdog::watch(const char* call) {
  const std::scoped_lock lock(mutex_);
  const auto wait = waits_.insert(waits_.end(), {.call = call, .since = std::chrono::steady_clock::now()});
  return {nullptr, [this, wait](void* /*nothing*/) {
            const std::scoped_lock again(mutex_);
            waits_.erase(wait);
          }};
}

void Watchdog::set_timeout(Seconds timeout) {
  const std::scoped_lock lock(mutex_);
  timeout_ = timeout;
}

void Watchdog::patrol(const std::stop_token& stop) {
  std::condition_variable_any asleep;
  std::unique_lock lock(mutex_);
  // It looks now and then rather than being woken, so that watching a call costs no system call.
  while (!asleep.wait_for(lock, stop, std::chrono::milliseconds(100), [&] { return stop.stop_requested(); })) {
    if (!waits_.empty() && inspect_) inspect_();
    if (waits_.empty() || std::chrono::steady_clock::now() - waits_.front().since < timeout_) continue;
    end_job_(c10::str("timed out after ", timeout_.count(), " s in ", waits_.front().call,
                      ". Another rank has stalled or died, or is in another call; one that has stalled does not "
                      "print this line. JoinOptions::timeout sets the limit."));
  }
}

}  // namespace ampguard::internal
