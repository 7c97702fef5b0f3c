// How ranks stay in step: small messages on the host, all of one size, each of which says what call it belongs to.
// Ranks that are in different calls, or one that has failed or left, then give an error in place of a hang.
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
};

// For work on a collective that the other ranks have already entered, where an exception would leave them waiting.
void or_end_job(Collectives& collectives, const std::function<void()>& work);

// What `work` threw, or null.
std::exception_ptr error_of(const std::function<void()>& work);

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

  // Every rank's message. If any brings an `error`, that rank rethrows it and the others throw RankError.
  template <class Message = std::monostate>
  std::vector<Message> exchange(SyncPoint call, const Message& mine = {}, const std::exception_ptr& error = nullptr) {
    static_assert(std::is_trivially_copyable_v<Message> && sizeof(Message) <= kMessageBytes);
    std::vector<Message> all(size());
    exchange_bytes(call, &mine, all.data(), sizeof(Message), error);
    return all;
  }
  // Runs `work`, and meets with what it throws. `work` may hold meetings of its own: a rank that is in one of those
  // when another has left `work` is told there, and then leaves it too.
  void run_on_all(SyncPoint call, const std::function<void()>& work);
  bool on_any_rank(SyncPoint call, bool holds);

  // Tells the others, and does not wait for them. Later meetings throw `why`.
  void leave(const std::string& why);

  // Only straight after a meeting, when all ranks are known to be at the same place.
  std::vector<std::string> all_gather_text(const std::string& text);
  // Not in a group of one.
  Collectives& host() const { return *host_; }
  // For another ControlPlane to go on with. This one then says no farewell.
  std::unique_ptr<Collectives> give_up_host() { return std::move(host_); }

 private:
  void exchange_bytes(SyncPoint call, const void* mine, void* all, size_t bytes, const std::exception_ptr& error);

  std::unique_ptr<Collectives> host_;
  int exceptions_at_start_ = std::uncaught_exceptions();
  std::string why_over_;  // once a rank has left, there can be no more meetings
  int depth_ = 0;         // how many calls of together() are open
  // If another rank has ended some of them: how many it still has open, and why.
  std::optional<std::pair<int, std::string>> cut_short_;
  std::optional<Pending> answer_;  // to this rank's farewell
};

}  // namespace ampguard::internal
