// How ranks stay in step: small messages on the host, all of one size, each of which says what call it belongs to.
// Ranks that are in different calls, or one that has failed or left, then give an error in place of a hang.
#pragma once

#include <array>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ampguard/ranks/collectives.h"

namespace ampguard::internal {

enum class Call : uint8_t {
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
};

// What a rank has to say. Whole numbers are exact up to 2^53.
using Note = std::array<double, 3>;

class Meetings {
 public:
  explicit Meetings(std::unique_ptr<Collectives> host);
  ~Meetings();
  Meetings(const Meetings&) = delete;
  Meetings& operator=(const Meetings&) = delete;

  // Every rank's note. If any brings an `error`, that rank rethrows it and the others throw RankError.
  std::vector<Note> meet(Call call, const Note& note = {}, const std::exception_ptr& error = nullptr);
  // Runs `work`, and meets with what it returns or throws.
  std::vector<Note> together(Call call, const std::function<Note()>& work);

  // Tells the others, and does not wait for them. Later meetings throw `why`.
  void leave(const std::string& why);

  // Only straight after a meeting, when all ranks are known to be at the same place.
  std::vector<std::string> share(const std::string& text);
  Collectives& host() const { return *host_; }
  // For another Meetings to go on with. This one then says no farewell.
  std::unique_ptr<Collectives> give_up_host() { return std::move(host_); }

 private:
  std::unique_ptr<Collectives> host_;
  int exceptions_at_start_ = std::uncaught_exceptions();
  std::string why_over_;           // once a rank has left, there can be no more meetings
  std::optional<Pending> answer_;  // to this rank's farewell
};

// For work on a collective that the other ranks have already entered, where an exception would leave them waiting.
void or_end_job(Collectives& collectives, const std::function<void()>& work);

// What `work` threw, or null.
std::exception_ptr error_of(const std::function<void()>& work);

}  // namespace ampguard::internal
