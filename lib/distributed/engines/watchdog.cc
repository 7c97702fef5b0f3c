#include "ampguard/distributed/engines/watchdog.h"

#include <algorithm>
#include <condition_variable>
#include <future>

namespace ampguard::internal {
namespace {

// The question is asked on a thread of its own, because CUDA may never answer behind a kernel that never ends.
bool says_yes_in_time(const std::function<bool()>& question, Seconds patience) {
  if (!question) return false;
  std::packaged_task<bool()> task(question);
  std::future<bool> answer = task.get_future();
  std::thread(std::move(task)).detach();
  return answer.wait_for(patience) == std::future_status::ready && answer.get();
}

}  // namespace

Watchdog::Watchdog(Seconds timeout, std::function<void(const std::string&)> end_job, std::function<void()> inspect)
    : end_job_(std::move(end_job)),
      inspect_(std::move(inspect)),
      timeout_(timeout),
      thread_([this](const std::stop_token& stop) { poll(stop); }) {}

std::shared_ptr<void> Watchdog::watch(const char* call, std::function<bool()> has_ended) {
  const std::scoped_lock lock(mutex_);
  const auto wait = waits_.insert(
      waits_.end(), {.call = call, .since = std::chrono::steady_clock::now(), .has_ended = std::move(has_ended)});
  return {nullptr, [this, wait](void* /*nothing*/) {
            // The wait is destroyed outside the lock, because its destructor may call into CUDA.
            std::list<Wait> ended;
            const std::scoped_lock again(mutex_);
            ended.splice(ended.end(), waits_, wait);
          }};
}

void Watchdog::set_timeout(Seconds timeout) {
  const std::scoped_lock lock(mutex_);
  timeout_ = timeout;
}

void Watchdog::poll(const std::stop_token& stop) {
  std::condition_variable_any asleep;
  std::unique_lock lock(mutex_);
  // The thread polls rather than being woken, so that watching a call costs no system call.
  while (!asleep.wait_for(lock, stop, std::chrono::milliseconds(100), [&] { return stop.stop_requested(); })) {
    const auto oldest = std::ranges::find(waits_, false, &Wait::is_over);
    if (oldest == waits_.end()) continue;
    if (inspect_) inspect_();
    if (std::chrono::steady_clock::now() - oldest->since < timeout_) continue;
    oldest->is_over = says_yes_in_time(oldest->has_ended, std::clamp(timeout_, Seconds(2), Seconds(60)));
    if (oldest->is_over) continue;
    if (on_timeout) on_timeout(oldest->call, timeout_);
    end_job_(c10::str("timed out after ", timeout_.count(), " s in ", oldest->call,
                      ". Another rank has stalled or died, or is in another call; one that has stalled does not "
                      "print this line. JoinOptions::timeout sets the limit."));
  }
}

}  // namespace ampguard::internal
