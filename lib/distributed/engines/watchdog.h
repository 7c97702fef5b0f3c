// The watchdog ends the job when a call into MPI or NCCL takes too long. It has a thread of its own, because the thread
// that made the call may be blocked inside the engine or the CUDA driver.
#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "ampguard/distributed/collectives.h"

namespace ampguard::internal {

class Watchdog {
 public:
  // `end_job` gets the reason, and does not return. `inspect` is called periodically while a call is watched, for an
  // engine that has to be asked whether it has failed.
  Watchdog(Seconds timeout, std::function<void(const std::string&)> end_job, std::function<void()> inspect = nullptr);

  // The call is timed for as long as the returned handle lives, and the handle must not outlive the Watchdog.
  // For a call whose end nobody waits for, the watchdog asks `has_ended` once the time is up.
  [[nodiscard]] std::shared_ptr<void> watch(const char* call, std::function<bool()> has_ended = nullptr);
  void set_timeout(Seconds timeout);

  // Tests use this hook to tell a timeout from a job's other endings. Every watchdog of the process calls it, on its
  // own thread, just before it ends the job. The hook has to be set before the call that times out begins.
  static inline std::function<void(const char* call, Seconds timeout)> on_timeout;

 private:
  struct Wait {
    const char* call;
    std::chrono::steady_clock::time_point since;
    std::function<bool()> has_ended;
    bool is_over = false;
  };

  void poll(const std::stop_token& stop);

  std::function<void(const std::string&)> end_job_;
  std::function<void()> inspect_;
  std::mutex mutex_;
  Seconds timeout_;
  std::list<Wait> waits_;  // The oldest wait comes first.
  std::jthread thread_;
};

}  // namespace ampguard::internal
