// What a loss function is, and what it returns.
#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <utility>

#include "ampguard/core/batches.h"

namespace ampguard {

// A Loss is a mean over `count` rows or tokens. Within a window, each micro-batch weighs as much as its count.
struct Loss {
  // A bare tensor is taken for a mean over the rows of the batch's first tensor.
  // NOLINTNEXTLINE(google-explicit-constructor): a loss function may return a bare tensor
  Loss(at::Tensor mean_loss) : mean(std::move(mean_loss)), count(1), is_bare(true) {}
  Loss(at::Tensor mean_loss, int64_t items) : mean(std::move(mean_loss)), count(items) {}

  // This form is for a mean over a sum of weights, such as class weights, that need not be a whole number.
  template <std::floating_point Real>
  Loss(at::Tensor mean_loss, Real total_weight) : mean(std::move(mean_loss)), count(0) {
    TORCH_CHECK_VALUE(total_weight >= 0 && total_weight < 0x1p53,
                      "ampguard: a loss's count must be finite and at least 0, but is ", total_weight);
    count = static_cast<int64_t>(std::ceil(total_weight));
    if (count > 0) weight_of_each = total_weight / static_cast<double>(count);
  }

  double weight() const { return static_cast<double>(count) * weight_of_each; }

  at::Tensor mean;
  int64_t count;  // A sum of weights is rounded up.
  double weight_of_each = 1;
  bool is_bare = false;
};

// A loss function runs under its caller's autocast. No loss, an undefined tensor or a count of 0 leaves the batch out.
using LossFunction = std::function<std::optional<Loss>(const Batch&)>;

}  // namespace ampguard
