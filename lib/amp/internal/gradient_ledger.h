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

 private:
  struct Entry {
    WeakTensor parameter;
    SharedVerdict scale;  // null once it is unscaled
    double divisor = 1;
    // Which tensor that holds for. It does not exist yet when backward begins, so it is noted later.
    std::optional<WeakTensor> gradient = std::nullopt;
    std::optional<int64_t> version_when_stepped = std::nullopt;
    bool iteration_has_ended = false;
  };

  // Null unless it is about the gradient that `parameter` has now.
  Entry* entry_of(const at::Tensor& parameter);

  std::mutex autograd_threads_;
  std::unordered_map<const void*, Entry> entries_;
};

}  // namespace ampguard::internal
