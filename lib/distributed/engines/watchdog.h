// Ends the job when a call into MPI or NCCL takes too long. It has a thread of its own, because the thread that made
// the call may be blocked inside the engine or the CUDA driver.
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
  // `end_job` gets the reason, and does not return. `inspect` is called now and then while a call is watched, for an
  // engine that has to be asked whether it has failed.
  Watchdog(Seconds timeout, std::function<void(const std::string&)> end_job, std::function<void()> inspect = nullptr);

  // The clock runs for as long as the result lives, which must not be longer than the Watchdog does.
  // For a call whose end nobody waits for, `has_ended` is asked once its time is up.
  [[nodiscard]] std::shared_ptr<void> watch(const char* call, std::function<bool()> has_ended = nullptr);
  void set_timeout(Seconds timeout);

 private:
  struct Wait {
    const char* call;
    std::chrono::steady_clock::time_point since;
    std::function<bool()> has_ended;
    bool is_over = false;
  };

  void patrol(const std::stop_token& stop);

  std::function<void(const std::string&)> end_job_;
  std::function<void()> inspect_;
  std::mutex mutex_;
  Seconds timeout_;
  std::list<Wait> waits_;  // oldest first
  std::jthread thread_;
};

}  // namespace ampguard::internal
