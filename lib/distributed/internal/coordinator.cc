#include "ampguard/distributed/internal/coordinator.h"

#include <ATen/ops/zeros.h>

#include <set>

#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/distributed/ranks.h"

namespace ampguard::internal {

Coordinator::Request Coordinator::earliest_of(const std::set<Request>& requested) const {
  for (const Request& request : requested) {
    if (order_ == nullptr || request.operation != Operation::kForward) break;
    const auto comes_before = [&](const Request& other) {
      return other.operation == Operation::kForward && order_->contains({other.subject, request.subject});
    };
    if (std::ranges::none_of(requested, comes_before)) return request;
  }
  return *requested.begin();
}

void Coordinator::note_layer(const Request& served, const std::vector<Request>& each) {
  const bool is_first = layers_served_.insert(served.subject).second;
  for (size_t rank = 0; rank < each.size(); ++rank) {
    if (each[rank] != served || std::ranges::count(layers_by_rank_[rank], served.subject) > 0) continue;
    layers_by_rank_[rank].push_back(served.subject);
    one_came_late_ = one_came_late_ || !is_first;
  }
}

bool Coordinator::learn_from_late_arrivals(LayerOrder& order) const {
  if (!one_came_late_) return false;
  const size_t known = order.size();
  for (const std::vector<int64_t>& layers : layers_by_rank_) {
    for (size_t later = 0; later < layers.size(); ++later) {
      for (size_t earlier = 0; earlier < later; ++earlier) order.emplace(layers[earlier], layers[later]);
    }
  }
  if (order.size() > known) return true;
  order.clear();
  throw RankError(
      "ampguard: the ranks run their SyncBatchNorm layers in different orders, so they cannot share statistics");
}

Coordinator::Request Coordinator::run_round(const Request& mine, const ServeUnit& serve, const at::Tensor& row,
                                            GatheredRows& gathered) {
  const std::vector<Request> each = control_plane_.exchange(SyncPoint::kGather, mine);
  const std::set<Request> requested(each.begin(), each.end());
  const Request least = earliest_of(requested);
  const auto is_for_a_unit = [](const Request& request) { return request.operation < Operation::kForward; };
  if (is_for_a_unit(least)) {
    if (!serve)
      throw RankError("ampguard: another rank is gathering a wrapped module. Every rank has to make the same calls.");
    for (const Request& request : requested) {
      if (is_for_a_unit(request)) serve(request, request == mine);
    }
    return is_for_a_unit(mine) ? mine : least;
  }
  if (least.operation == Operation::kNothing) return least;
  if (in_pass_ && least.operation == Operation::kForward) note_layer(least, each);
  gathered = {.round = ++rounds_, .rows = at::zeros({control_plane_.size(), least.length}, at::kDouble)};
  control_plane_.host().all_gather(gathered.rows, least == mine ? row : at::zeros({least.length}, at::kDouble)).wait();
  return least;
}

void Coordinator::begin_pass(ServeUnit serve, const LayerOrder& order) {
  order_ = &order;
  layers_by_rank_.assign(control_plane_.size(), {});
  layers_served_.clear();
  shared_.clear();
  one_came_late_ = false;
  serve_ = std::move(serve);
  in_pass_ = true;
}

void Coordinator::begin_backward(double weight) {
  weight_ = weight;
  in_backward_ = true;
}

void Coordinator::end_pass() {
  const ScopeGuard even_on_error([&] {
    serve_ = nullptr;
    order_ = nullptr;
    in_pass_ = in_backward_ = false;
    weight_ = 1;
    forwards_.clear();
  });
  for (GatheredRows unread; run_round({}, serve_, {}, unread).operation != Operation::kNothing;) {
  }
}

void Coordinator::request_unit(Operation operation, int64_t unit, const ServeUnit& serve) {
  const std::scoped_lock lock(mutex_);
  GatheredRows unread;
  run_round({.operation = operation, .subject = unit}, serve, {}, unread);
}

Coordinator::GatheredRows Coordinator::all_gather_row(Operation operation, int64_t subject, const at::Tensor& row) {
  const std::scoped_lock lock(mutex_);
  const Request mine{.operation = operation, .subject = subject, .length = row.numel()};
  for (size_t index = forwards_.size(); in_backward_ && index-- > 0;) {
    const auto& [request, answer] = forwards_[index];
    if (request == mine && answer.rows[control_plane_.rank()].equal(row)) return answer;
  }
  GatheredRows gathered;
  while (run_round(mine, serve_, row, gathered) != mine) {
  }
  if (in_pass_ && operation == Operation::kForward) forwards_.emplace_back(mine, gathered);
  if (in_pass_) {
    shared_.push_back({.subject = subject,
                       .round = gathered.round,
                       .in_backward = operation == Operation::kBackward,
                       .rows = gathered.rows});
  }
  return gathered;
}

}  // namespace ampguard::internal
