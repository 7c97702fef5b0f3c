// The control plane keeps ranks in step. At each sync point they exchange small messages on the host, which are all of
// one size and name that point. So a rank that is elsewhere, has failed or has left causes an error and not a hang.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ampguard/distributed/collectives.h"

namespace ampguard::internal {

enum class SyncPoint : uint8_t {
  kLeave,
  kLeaveOnError,
  kBarrier,
  kStart,
  kFit,
  kBatch,
  kFinishWindow,
  kStep,
  kValidate,
  kRefresh,
  kGather,
  kOptimizerState,
  kSave,
  kLoad,
  kCallback,
  kSchedule,
  kData,
  kRecord,
};

// or_end_job() ends all ranks if `work` throws. It is for a collective in which the others would be left waiting.
void or_end_job(Collectives& collectives, const std::function<void()>& work);

// error_of() runs `work` and returns what it threw, or null.
std::exception_ptr error_of(const std::function<void()>& work);

// The text leaves out LibTorch's backtrace.
std::string text_of_error(const std::exception_ptr& error);

class ControlPlane {
 public:
  static constexpr size_t kMessageBytes = 48;

  // With no `host`, this process is a group of one.
  explicit ControlPlane(std::unique_ptr<Collectives> host = nullptr) : host_(std::move(host)) {}
  ~ControlPlane();
  ControlPlane(const ControlPlane&) = delete;
  ControlPlane& operator=(const ControlPlane&) = delete;

  int rank() const { return host_ ? host_->rank() : 0; }
  int size() const { return host_ ? host_->size() : 1; }

  // exchange() returns every rank's message. A rank that brings an `error` rethrows it, and the others throw RankError.
  template <class Message = std::monostate>
  std::vector<Message> exchange(SyncPoint call, const Message& mine = {}, const std::exception_ptr& error = nullptr) {
    static_assert(std::is_trivially_copyable_v<Message> && sizeof(Message) <= kMessageBytes);
    std::vector<Message> all(size());
    exchange_bytes(call, &mine, all.data(), sizeof(Message), error);
    return all;
  }
  // run_on_all() runs `work` and then exchanges what it threw. `work` may have sync points of its own. A rank that is
  // at one of those when another has left `work` gets the error there, and so leaves `work` too.
  void run_on_all(SyncPoint call, const std::function<void()>& work);
  bool on_any_rank(SyncPoint call, bool holds);

  // leave() tells the other ranks, and does not wait for them. Later exchanges throw `why`.
  void leave(const std::string& why);

  // This collective may be called only straight after an exchange, when all ranks are known to be at the same point.
  std::vector<std::string> all_gather_text(const std::string& text);
  // A group of one has no host.
  Collectives& host() const { return *host_; }
  // give_up_host() lets another ControlPlane go on with the engine. This one then does not announce that it leaves.
  std::unique_ptr<Collectives> give_up_host() { return std::move(host_); }

 private:
  void exchange_bytes(SyncPoint call, const void* mine, void* all, size_t bytes, const std::exception_ptr& error);

  std::unique_ptr<Collectives> host_;
  int exceptions_at_start_ = std::uncaught_exceptions();
  std::string closed_because_;  // This is set once a rank has left, after which no exchange is possible.
  int depth_ = 0;               // This many calls of run_on_all() are open.
  // If another rank has left some of those calls, this holds the number that it still has open, and its reason.
  std::optional<std::pair<int, std::string>> aborted_;
  std::optional<Pending> leave_reply_;  // This is the exchange in which this rank announced that it leaves.
};

}  // namespace ampguard::internal
