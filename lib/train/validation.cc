#include "ampguard/train/validation.h"

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/train/internal/metric_accumulator.h"
#include "kernels/ieee.h"

namespace ampguard {

ValidationResult validate(ModuleRef model, const Batches& batches, const ValidationFunction& function) {
  TORCH_CHECK_VALUE(function, "ampguard: the validation function is empty");
  internal::MetricAccumulator accumulator;
  accumulator.score(*model, internal::device_among(internal::named_state(*model).values()), batches, function,
                    /*warns=*/true);
  internal::ControlPlane alone;
  return accumulator.reduce(alone);
}

BestSoFar::BestSoFar(const MonitorOptions& options) { set_options(options); }

void BestSoFar::set_options(const MonitorOptions& options) {
  internal::check_non_negative("min_improvement", options.min_improvement);
  if (options.patience) internal::check_at_least("patience", *options.patience, 1);
  options_ = options;
}

int64_t BestSoFar::more_without_scores(const ValidationResult& result) const {
  if (!best_ || !knows_this_metric() || best_->batches != result.batches || !best_->batches_without_scores) return 0;
  return result.batches_without_scores.value_or(0) - *best_->batches_without_scores;
}

bool BestSoFar::is_more_complete(const ValidationResult& result) const {
  return !best_ || !knows_this_metric() || more_without_scores(result) < 0;
}

double BestSoFar::comparable_value(const ValidationResult& result) const {
  if (result.metrics.empty()) return NAN;
  if (!result.metrics.contains(options_.metric)) {
    std::string names;
    for (const auto& metric : result.metrics) names += (names.empty() ? "" : ", ") + metric.first;
    TORCH_CHECK_VALUE(false, "ampguard: the monitored metric is '", options_.metric, "', but the validation gave ",
                      names);
  }
  return more_without_scores(result) <= 0 ? result.metrics.at(options_.metric) : NAN;
}

bool BestSoFar::note(const ValidationResult& result) {
  const double value = comparable_value(result);
  if (!knows_this_metric()) {
    best_.reset();
    best_by_ = goal();
    since_best_ = 0;
  }
  const double sign = options_.higher_is_better ? 1 : -1;
  const bool wins =
      is_finite(value) &&
      (is_more_complete(result) || sign * (value - best_->metrics.at(options_.metric)) > options_.min_improvement);
  since_best_ = wins ? 0 : since_best_ + 1;
  if (wins) best_.emplace(result).is_best = true;
  return wins;
}

bool BestSoFar::is_out_of_patience() const {
  return options_.patience && knows_this_metric() && since_best_ >= *options_.patience;
}

NamedTensors BestSoFar::state_dict() const {
  NamedTensors state;
  if (best_by_.empty()) return state;
  const internal::StateWriter out(state);
  int64_t since_best = since_best_;
  out.add_text("goal", best_by_);
  out.add(internal::Counts{{"since_best", &since_best}});
  if (best_) internal::save_result(*best_, out.in("result"));
  return state;
}

void BestSoFar::load_state_dict(const NamedTensors& state) {
  const internal::StateReader in(state, "ampguard: the saved best result");
  BestSoFar loaded(options_);
  if (in.has("goal")) loaded.best_by_ = in.text("goal");
  in.read_if_there({{"since_best", &loaded.since_best_}});
  loaded.best_ = internal::saved_result(in.in("result"));
  in.check_all_used();
  *this = loaded;
}

}  // namespace ampguard
