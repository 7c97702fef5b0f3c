#include "ampguard/optim/plateau.h"

#include "ampguard/core/internal/checks.h"
#include "ampguard/optim/internal/optimizer_adapter.h"

namespace ampguard {

ReduceOnPlateau::ReduceOnPlateau(torch::optim::Optimizer& optimizer, const PlateauOptions& options)
    : LRScheduler(optimizer), scheduled_(optimizer), options_(options) {
  internal::check_fraction("factor", options.factor);
  internal::check_at_least("patience", options.patience, 0);
  internal::check_at_least("cooldown", options.cooldown, 0);
  internal::check_non_negative("threshold", options.threshold);
  internal::check_non_negative("min_lr", options.min_lr);
  internal::check_non_negative("eps", options.eps);
}

bool ReduceOnPlateau::improves(double metric) const {
  const double sign = options_.higher_is_better ? 1 : -1;
  if (!best_) return sign * metric > -INFINITY;
  // PyTorch multiplies the best by 1 - threshold, which makes a negative one easier to beat.
  const double margin = options_.threshold * (options_.relative_threshold ? std::abs(*best_) : 1);
  return sign * metric > (sign * *best_) + margin;
}

void ReduceOnPlateau::step(double metric) {
  ++results_seen_;
  ++bad_results_;
  if (improves(metric)) {
    best_ = metric;
    bad_results_ = 0;
  }
  if (cooldown_left_ > 0) {
    --cooldown_left_;
    bad_results_ = 0;
  }
  if (bad_results_ <= options_.patience) return;
  for (size_t group = 0; group < scheduled_.param_groups().size(); ++group) {
    const double rate = scheduled_.param_groups()[group].options().get_lr();
    const double lower = std::max(rate * options_.factor, options_.min_lr);
    if (rate - lower > options_.eps) internal::adapter_of(scheduled_)->rates().cut(scheduled_, group, lower);
  }
  cooldown_left_ = options_.cooldown;
  bad_results_ = 0;
}

NamedTensors ReduceOnPlateau::state_dict() const {
  NamedTensors state;
  const internal::StateWriter out(state);
  auto [seen, bad, cooldown] = std::tuple(results_seen_, bad_results_, cooldown_left_);
  out.add(internal::Counts{{"results_seen", &seen}, {"bad_results", &bad}, {"cooldown_left", &cooldown}});
  if (best_) out.add("best", *best_);
  return state;
}

void ReduceOnPlateau::load_state_dict(const NamedTensors& state) {
  const internal::StateReader in(state, "ampguard: the plateau's saved state");
  auto [seen, bad, cooldown] = std::array<int64_t, 3>();
  in.read({{"results_seen", &seen}, {"bad_results", &bad}, {"cooldown_left", &cooldown}});
  best_ = in.has("best") ? std::optional(in.number("best")) : std::nullopt;
  std::tie(results_seen_, bad_results_, cooldown_left_) = std::tie(seen, bad, cooldown);
}

}  // namespace ampguard
