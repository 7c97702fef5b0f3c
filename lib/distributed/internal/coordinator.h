// The Coordinator orders the collectives of a forward and backward pass, in which the ranks may run different modules.
//
// Which modules a rank runs depends on its data, and it may stop halfway or have no batch at all. So the ranks
// exchange requests in rounds, all of them serve what is requested, and a rank that is done goes on serving until the
// others are done too.
#pragma once

#include <mutex>
#include <set>

#include "ampguard/core/internal/replay_mode.h"
#include "ampguard/distributed/internal/control_plane.h"

namespace ampguard::internal {

class Coordinator {
 public:
  // A unit is a wrapped module, and kForward and kBackward exchange a SyncBatchNorm layer's statistics. A round serves
  // all requests for units. If there are none, it serves only the earliest other request, so that ranks which are on
  // their way to the same layer catch up with each other.
  enum class Operation : uint8_t { kGatherUnit, kReduceUnit, kForward, kBackward, kNothing };
  struct Request {
    Operation operation = Operation::kNothing;
    int64_t subject = 0;
    int64_t length = 0;
    auto operator<=>(const Request&) const = default;
  };
  using ServeUnit = std::function<void(const Request&, bool is_mine)>;

  struct GatheredRows {
    int64_t round = 0;  // The round is the same on all ranks that took part, and grows with each call.
    at::Tensor rows;    // Each rank has a row, which holds zeros if that rank requested something else.
  };

  explicit Coordinator(ControlPlane& control_plane) : control_plane_(control_plane) {}

  // In each pair, the first layer is known to run before the second. Other layers are ordered by their numbers.
  using LayerOrder = std::set<std::pair<int64_t, int64_t>>;

  // `order` has to outlive the pass.
  void begin_pass(ServeUnit serve, const LayerOrder& order);
  // The result is true if, in the last pass, a rank reached a layer after the others had gone through it. What that
  // pass showed is then added to `order`, so that it can be run again. The call throws if no order suits all ranks.
  bool learn_from_late_arrivals(LayerOrder& order) const;
  // `weight` is what this rank's gradients will be multiplied by.
  void begin_backward(double weight);
  void end_backward() { in_backward_ = false; }
  void end_pass();
  double weight() const { return weight_; }

  void request_unit(Operation operation, int64_t unit, const ServeUnit& serve);
  // all_gather_row() exchanges fp64 rows on the CPU with the ranks that make the same request. When recompute() runs a
  // layer again, the layer gets the rows that it got at first, whichever ranks are still there.
  GatheredRows all_gather_row(Operation operation, int64_t subject, const at::Tensor& row);
  // Returns the rows that this rank got in the last pass, with which a replay needs no other rank.
  const std::vector<SharedStatistics>& shared_in_last_pass() const { return shared_; }

 private:
  // run_round() returns this rank's request if the round served it, and otherwise a request that it did serve.
  Request run_round(const Request& mine, const ServeUnit& serve, const at::Tensor& row, GatheredRows& gathered);
  Request earliest_of(const std::set<Request>& requested) const;
  void note_layer(const Request& served, const std::vector<Request>& each);

  ControlPlane& control_plane_;
  const LayerOrder* order_ = nullptr;
  std::vector<std::vector<int64_t>> layers_by_rank_;  // Each list is in the order of first use in this pass.
  std::set<int64_t> layers_served_;
  bool one_came_late_ = false;
  std::recursive_mutex mutex_;
  ServeUnit serve_;
  int64_t rounds_ = 0;
  bool in_pass_ = false;
  bool in_backward_ = false;
  double weight_ = 1;
  std::vector<std::pair<Request, GatheredRows>> forwards_;
  std::vector<SharedStatistics> shared_;
};

}  // namespace ampguard::internal
