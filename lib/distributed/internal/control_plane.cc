#include "ampguard/distributed/internal/control_plane.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <list>
#include <mutex>

#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/distributed/ranks.h"

namespace ampguard::internal {
namespace {

struct Envelope {
  SyncPoint call = SyncPoint::kLeave;
  bool failed = false;
  int depth = 0;
  std::array<char, ControlPlane::kMessageBytes> message = {};
};

const char* activity(SyncPoint call) {
  constexpr std::array kActivities = {"has left",
                                      "has left with an exception",
                                      "is in barrier()",
                                      "is building a Trainer",
                                      "is starting fit() or an epoch",
                                      "is training on a batch",
                                      "is in finish_window()",
                                      "is taking a step",
                                      "is in validate()",
                                      "is refreshing BatchNorm",
                                      "is gathering a wrapped module or a batch's statistics",
                                      "is reading a sharded optimizer's state",
                                      "is in save()",
                                      "is in load()",
                                      "has returned from a callback",
                                      "has stepped its scheduler",
                                      "has come to the end of its data",
                                      "is recording a failure"};
  return kActivities.at(static_cast<size_t>(call));
}

Pending send(Collectives& host, const Envelope& envelope, at::Tensor& received) {
  const at::Tensor mine = at::empty({sizeof(Envelope)}, at::kByte);
  std::memcpy(mine.data_ptr(), &envelope, sizeof(envelope));
  received = at::empty({host.size() * mine.numel()}, at::kByte);
  return host.all_gather(received, mine);
}

}  // namespace

std::string text_of_error(const std::exception_ptr& error) {
  if (!error) return "";
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error& libtorch) {
    return libtorch.what_without_backtrace();
  } catch (const std::exception& standard) {
    return standard.what();
  } catch (...) {
    return "an exception that is not a std::exception";
  }
}

ControlPlane::~ControlPlane() {
  if (host_) leave("");
  if (!leave_reply_) return;
  // The reply is awaited at exit, because an exception must reach its handler and be printed even if none ever comes.
  struct Departure {
    std::unique_ptr<Collectives> host;
    Pending reply;
  };
  Departure own{std::move(host_), std::move(*leave_reply_)};
  // A global may hold its Ranks until after the list has been destroyed. That one waits here, since it is at exit too.
  static std::atomic<bool> list_is_gone = false;
  if (list_is_gone) return;
  struct Departures {
    ~Departures() { list_is_gone = true; }
    std::mutex mutex;
    std::list<Departure> list;
  };
  static Departures departures;
  const std::scoped_lock lock(departures.mutex);
  departures.list.push_back(std::move(own));
}

void ControlPlane::leave(const std::string& why) {
  if (!closed_because_.empty()) return;
  closed_because_ = why;
  const bool on_error = std::uncaught_exceptions() > exceptions_at_start_;
  // A rank that is done may have to wait long for one that is exporting the model.
  if (!on_error) host_->set_timeout(Seconds(INFINITY));
  at::Tensor unread;
  leave_reply_.emplace(send(*host_, {.call = on_error ? SyncPoint::kLeaveOnError : SyncPoint::kLeave}, unread));
  host_->make_progress();
}

void ControlPlane::exchange_bytes(SyncPoint call, const void* mine, void* all, size_t bytes,
                                  const std::exception_ptr& error) {
  if (!closed_because_.empty() || aborted_) {
    if (error) std::rethrow_exception(error);
    throw RankError(aborted_ ? aborted_->second : closed_because_);
  }
  Envelope own{.call = call, .failed = error != nullptr, .depth = depth_};
  std::memcpy(own.message.data(), mine, bytes);
  std::vector<Envelope> messages(size(), own);
  if (host_) {
    at::Tensor received;
    send(*host_, own, received).wait();
    std::memcpy(static_cast<void*>(messages.data()), received.const_data_ptr(), received.nbytes());
  }

  std::string disagreement;
  for (size_t rank = 0; rank < messages.size(); ++rank) {
    std::memcpy(static_cast<char*>(all) + (rank * bytes), messages[rank].message.data(), bytes);
    const SyncPoint theirs = messages[rank].call;
    const bool left = theirs == SyncPoint::kLeave || theirs == SyncPoint::kLeaveOnError;
    if ((theirs == call && messages[rank].depth == depth_) || !(left || disagreement.empty())) continue;
    disagreement = c10::str("ampguard: rank ", host_->rank(), " ", activity(call), ", but rank ", rank, " ",
                            activity(theirs), left ? "" : ". Every rank has to make the same calls.");
    if (left) closed_because_ = disagreement;
  }
  const auto failed = std::ranges::find(messages, true, &Envelope::failed);
  if (closed_because_.empty() && failed != messages.end()) {
    const auto rank = failed - messages.begin();
    disagreement = c10::str("ampguard: rank ", rank, " failed: ", all_gather_text(text_of_error(error)).at(rank));
  }
  const int outermost = std::ranges::min(messages, {}, &Envelope::depth).depth;
  if (closed_because_.empty() && outermost < depth_) aborted_.emplace(outermost, disagreement);
  if (error) std::rethrow_exception(error);
  if (!disagreement.empty()) throw RankError(disagreement);
}

void ControlPlane::run_on_all(SyncPoint call, const std::function<void()>& work) {
  ++depth_;
  const std::exception_ptr error = error_of(work);
  --depth_;
  const ScopeGuard level_again([&] {
    if (aborted_ && aborted_->first >= depth_) aborted_.reset();
  });
  exchange(call, std::monostate(), error);
}

bool ControlPlane::on_any_rank(SyncPoint call, bool holds) {
  struct Vote {
    bool holds;
  };
  return std::ranges::any_of(exchange(call, Vote{holds}), &Vote::holds);
}

std::vector<std::string> ControlPlane::all_gather_text(const std::string& text) {
  if (!host_) return {text};
  const at::Tensor lengths = at::empty({host_->size()}, at::kLong);
  host_->all_gather(lengths, at::tensor({static_cast<int64_t>(text.size())}, at::kLong)).wait();
  const auto longest = lengths.max().item<int64_t>();
  const at::Tensor mine = at::zeros({longest}, at::kByte);
  text.copy(static_cast<char*>(mine.data_ptr()), text.size());
  const at::Tensor all = at::empty({host_->size() * longest}, at::kByte);
  host_->all_gather(all, mine).wait();

  std::vector<std::string> texts(host_->size());
  for (int rank = 0; rank < host_->size() && longest > 0; ++rank) {
    texts[rank].assign(static_cast<const char*>(all.const_data_ptr()) + (rank * longest),
                       lengths[rank].item<int64_t>());
  }
  return texts;
}

void or_end_job(Collectives& collectives, const std::function<void()>& work) {
  if (const std::exception_ptr error = error_of(work)) collectives.end_job(text_of_error(error));
}

std::exception_ptr error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    return std::current_exception();
  }
  return nullptr;
}

}  // namespace ampguard::internal
