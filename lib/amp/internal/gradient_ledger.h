// Remembers the scale that each gradient was made with, so that in any order of calls it is divided by that one, once.
// A gradient that it knows nothing of, such as one that was set by hand, is taken to carry the current scale.
#pragma once

#include <mutex>
#include <unordered_map>

#include "ampguard/base/internal/parameters.h"
#include "ampguard/step/internal/transaction.h"

namespace ampguard::internal {

class GradientLedger {
 public:
  // As a backward pass begins. Gradients that it will add to are first brought to its `scale`.
  void before_backward(const Tensors& leaves, const SharedVerdict& scale);

  struct Survey {
    bool any_gradient = false;
    bool any_known = false;
    bool all_carry_the_scale = true;
    bool all_are_spent = true;  // of the known ones: stepped on in an iteration that has ended
  };
  Survey survey(const torch::optim::Optimizer& optimizer, const SharedVerdict& scale);

  // Divides each gradient by its own scale and by the divisor, unless that has been done. Throws before any change.
  void unscale(const torch::optim::Optimizer& optimizer, const Scaling& scaling);
  void after_step(const torch::optim::Optimizer& optimizer);
  void end_iteration();
  void clear();

  // A graph's replays write and use gradients unseen. So once the scale is held for graphs, a gradient that awaits its
  // step is kept at the current scale, and one that has had it is forgotten. `held` has taken the place of `before`.
  void hold_for_graphs(const SharedVerdict& before, const SharedVerdict& held);
  // Just before the `held` scale is overwritten with the `next`.
  void carry_over(const SharedVerdict& held, const SharedVerdict& next);
  // In place of end_iteration(). It puts back the gradients that unscale() has replaced, because graphs point to them.
  void end_iteration_with_graphs();

 private:
  struct Entry {
    WeakTensor parameter;
    SharedVerdict scale;  // null once it is unscaled
    double divisor = 1;
    // Which tensor that holds for. It does not exist yet when backward begins, so it is noted later.
    std::optional<WeakTensor> gradient = std::nullopt;
    std::optional<int64_t> version_when_stepped = std::nullopt;
    bool iteration_has_ended = false;
    std::optional<int64_t> version_when_left = std::nullopt;  // by the end of an iteration, with no step
  };

  // Null unless it is about the gradient that `parameter` has now.
  Entry* entry_of(const at::Tensor& parameter);

  std::mutex autograd_threads_;
  std::unordered_map<const void*, Entry> entries_;
  Tensors carried_in_graphs_;                                // the program cannot know that a replay writes to these
  std::vector<std::pair<at::Tensor, at::Tensor>> replaced_;  // a parameter, and its gradient before
};

}  // namespace ampguard::internal
