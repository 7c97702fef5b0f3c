#include "ampguard/train/internal/stop_signals.h"

#include <c10/util/Exception.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <mutex>
#include <thread>

namespace ampguard::internal {
namespace {

// A handler belongs to the process, so all Trainers share this state. The mutex is for those who change it.
struct CaughtSignals {
  std::mutex mutex;
  std::array<int, NSIG> listeners = {};
  std::array<struct sigaction, NSIG> earlier = {};
  std::atomic<StopSignals*> first = nullptr;
  std::atomic<int> handlers_running = 0;
  std::atomic<pid_t> process = 0;
};
// NOLINTNEXTLINE(cppcoreguidelines-avoid-non-const-global-variables): a handler can reach nothing else.
constinit CaughtSignals caught_signals;

void check_can_stop_on(int signal) {
  struct sigaction present = {};
  TORCH_CHECK_VALUE(sigaction(signal, nullptr, &present) == 0, "ampguard: stop_on_signals has ", signal,
                    ", which is not a signal that a program can use");
  TORCH_CHECK_VALUE(signal != SIGKILL && signal != SIGSTOP, "ampguard: stop_on_signals has ", signal,
                    ", but SIGKILL and SIGSTOP cannot be caught");
  TORCH_CHECK_VALUE(!std::set({SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP}).contains(signal),
                    "ampguard: stop_on_signals has ", signal,
                    ", which reports a crash that training cannot go on from");
}

}  // namespace

void StopSignals::handle(int signal) {
  // A forked child has inherited the handler but not the fit(), so it would otherwise never answer the signal.
  if (getpid() != caught_signals.process) {
    sigaction(signal, &caught_signals.earlier[signal], nullptr);
    raise(signal);
    return;
  }
  ++caught_signals.handlers_running;
  for (StopSignals* each = caught_signals.first; each != nullptr; each = each->next_) {
    if (each->signals_.contains(signal)) each->flag_ = true;
  }
  --caught_signals.handlers_running;
}

StopSignals::StopSignals(const std::vector<int>& signals, std::atomic<bool>& flag)
    : signals_(signals.begin(), signals.end()), flag_(flag) {
  for (const int signal : signals_) check_can_stop_on(signal);
  const std::scoped_lock lock(caught_signals.mutex);
  caught_signals.process = getpid();
  next_ = caught_signals.first.load();
  caught_signals.first = this;
  struct sigaction ours = {};
  ours.sa_handler = handle;
  ours.sa_flags = SA_RESTART;  // A read or a write that the signal interrupts, as in a data loader, must not fail.
  for (const int signal : signals_) {
    if (caught_signals.listeners[signal]++ == 0) sigaction(signal, &ours, &caught_signals.earlier[signal]);
  }
}

void StopSignals::mute() {
  const std::scoped_lock lock(caught_signals.mutex);
  std::atomic<StopSignals*>* link = &caught_signals.first;
  while (*link != nullptr && *link != this) link = &link->load()->next_;
  if (*link == this) *link = next_.load();
  // A handler on another thread may still be looking at this object.
  while (caught_signals.handlers_running > 0) std::this_thread::yield();
}

StopSignals::~StopSignals() {
  mute();
  const std::scoped_lock lock(caught_signals.mutex);
  for (const int signal : signals_) {
    struct sigaction present = {};
    sigaction(signal, nullptr, &present);
    // A handler that the program has installed in the meantime stays.
    if (--caught_signals.listeners[signal] == 0 && present.sa_handler == handle)
      sigaction(signal, &caught_signals.earlier[signal], nullptr);
  }
}

}  // namespace ampguard::internal
