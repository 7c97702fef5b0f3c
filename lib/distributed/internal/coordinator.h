// The collectives of a pass, in which the ranks go their own ways.
//
// Which modules a rank runs depends on its data, and it may stop halfway or have no batch at all. So each collective
// is asked for in a meeting, all ranks serve what is asked, and a rank that is done goes on serving until the others
// are done too.
#pragma once

#include <mutex>

#include <set>
#include "ampguard/core/types.h"
#include "ampguard/distributed/internal/control_plane.h"

namespace ampguard::internal {

class Coordinator {
 public:
  // Requests for units are all served at once. Of the others only the earliest is, and only when there are none of
  // those, so that ranks which are on their way to the same layer catch up with each other.
  enum class Operation : uint8_t { kGatherUnit, kReduceUnit, kForward, kBackward, kNothing };
  struct Request {
    Operation want = Operation::kNothing;
    int64_t subject = 0;
    int64_t length = 0;
    auto operator<=>(const Request&) const = default;
  };
  using ServeUnit = std::function<void(const Request&, bool is_mine)>;

  struct GatheredRows {
    int64_t round = 0;  // the same for the ranks that shared, and higher for each later call
    at::Tensor rows;    // one a rank, and zeros for a rank that asked for something else
  };

  explicit Coordinator(ControlPlane& control_plane) : control_plane_(control_plane) {}

  // Pairs of layers, of which the first is known to run before the second. Otherwise their numbers decide.
  using LayerOrder = std::set<std::pair<int64_t, int64_t>>;

  // `order` has to outlive the pass.
  void begin_pass(ServeUnit serve, const LayerOrder& order);
  // Whether a rank came to a layer in the last pass after the others had gone through it. If so, this adds what that
  // pass showed to `order`, so that the pass can be run again. It throws if no order suits all ranks.
  bool learn_from_late_arrivals(LayerOrder& order) const;
  // `weight` is what this rank's gradients will be multiplied by.
  void begin_backward(double weight);
  void end_backward() { in_backward_ = false; }
  void end_pass();
  double weight() const { return weight_; }

  void ask_for_unit(Operation want, int64_t unit, const ServeUnit& serve);
  // Exchanges fp64 rows on the CPU with the ranks that want the same. When recompute() runs a layer again, it gets the
  // answer that it got at first, whoever is still there.
  GatheredRows all_gather_row(Operation want, int64_t subject, const at::Tensor& row);

 private:
  // One meeting. The result is the request that was served, or this rank's own if that was.
  Request hold_round(const Request& mine, const ServeUnit& serve, const at::Tensor& row, GatheredRows& shared);
  Request earliest_of(const std::set<Request>& wanted) const;
  void note_layer(const Request& served, const std::vector<Request>& each);

  ControlPlane& control_plane_;
  const LayerOrder* order_ = nullptr;
  std::vector<std::vector<int64_t>> layers_by_rank_;  // in the order in which each first ran them in this pass
  std::set<int64_t> layers_served_;
  bool one_came_late_ = false;
  std::recursive_mutex mutex_;
  ServeUnit serve_;
  int64_t rounds_ = 0;
  bool in_pass_ = false;
  bool in_backward_ = false;
  double weight_ = 1;
  std::vector<std::pair<Request, GatheredRows>> forwards_;
};

}  // namespace ampguard::internal
