#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>

#include "ampguard/data/batches.h"

namespace ampguard {

// A mean over `count` rows or tokens. Within a window, each micro-batch weighs as much as its count.
struct Loss {
  // NOLINTNEXTLINE(google-explicit-constructor): a loss function may return a bare tensor
  Loss(at::Tensor mean_loss, int64_t items = 1) : mean(std::move(mean_loss)), count(items) {}

  at::Tensor mean;
  int64_t count;
};

// Runs under its caller's autocast. No loss, an undefined tensor and a count of 0 all leave the batch out.
using LossFunction = std::function<std::optional<Loss>(const Batch&)>;

}  // namespace ampguard
