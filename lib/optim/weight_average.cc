#include "ampguard/optim/weight_average.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/precision.h"

namespace ampguard {

WeightAverage::WeightAverage(std::optional<double> decay) : decay_(decay) {
  if (decay) internal::check_fraction("decay", *decay);
}

void WeightAverage::load_state(const NamedTensors& weights, int64_t count) {
  internal::check_at_least("count", count, weights.is_empty() ? 0 : 1);
  NamedTensors copies;
  for (const auto& item : weights) {
    TORCH_CHECK_VALUE(item->is_floating_point(), "ampguard: cannot average '", item.key(), "', which is ",
                      item->scalar_type());
    copies.insert(item.key(), internal::widened(item->detach()).clone());
  }
  average_ = std::move(copies);
  count_ = count;
}

void WeightAverage::update(const NamedTensors& weights) {
  if (count_ == 0) {
    load_state(weights, 1);
    return;
  }
  TORCH_CHECK_VALUE(weights.size() == average_.size(), "ampguard: the average holds ", average_.size(),
                    " tensors, but was given ", weights.size());
  for (const auto& item : weights) {
    const at::Tensor* known = average_.find(item.key());
    TORCH_CHECK_VALUE(known != nullptr && known->sizes() == item->sizes(), "ampguard: the average has no '", item.key(),
                      "' of shape ", item->sizes());
  }
  ++count_;
  const double new_share = decay_ ? 1 - *decay_ : 1.0 / static_cast<double>(count_);
  for (const auto& item : weights) {
    at::Tensor& average = average_[item.key()];
    // An average that was loaded from a checkpoint is on the CPU.
    if (average.is_cpu()) average = average.to(item->device());
    average.lerp_(item->detach().to(average.options()), new_share);
  }
}

double swa_learning_rate(const SwaOptions& options, double initial_lr, int64_t epochs) {
  if (!options.lr) return initial_lr;
  if (epochs >= options.anneal_epochs) return *options.lr;
  const double elapsed = static_cast<double>(std::max<int64_t>(epochs, 0)) / static_cast<double>(options.anneal_epochs);
  const double share =
      options.annealing == Annealing::kLinear ? elapsed : (1 - std::cos(std::numbers::pi * elapsed)) / 2;
  return initial_lr + (share * (*options.lr - initial_lr));
}

}  // namespace ampguard
