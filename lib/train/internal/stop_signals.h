// While a StopSignals lives, each of its signals sets a flag. Several may live at once, on any threads, and a signal's
// earlier handler comes back when the last one that listens for it ends.
#pragma once

#include <atomic>
#include <set>
#include <vector>

namespace ampguard::internal {

class StopSignals {
 public:
  // The constructor throws, with no handler changed, for a signal that a program cannot catch and go on from.
  StopSignals(const std::vector<int>& signals, std::atomic<bool>& flag);
  ~StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  // After this call the signals are still caught, but no longer set the flag.
  void mute();

 private:
  static void handle(int signal);

  const std::set<int> signals_;
  std::atomic<bool>& flag_;
  // The objects that are not muted form a list, which a handler can walk without a lock.
  std::atomic<StopSignals*> next_ = nullptr;
};

}  // namespace ampguard::internal
