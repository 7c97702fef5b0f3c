#include "ampguard/train/internal/metric_accumulator.h"

#include <c10/core/GradMode.h>

#include <nlohmann/json.hpp>

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/snapshots.h"
#include "kernels/ieee.h"

namespace ampguard::internal {
namespace {

Counts counts_in(ValidationResult& result) {
  return {{"batches", &result.batches},
          {"batches_left_out", &result.batches_left_out},
          {"applied_steps", &result.applied_steps}};
}

// -inf is not a bad value, because masks hold it on purpose. A NaN may mark a missing target, and so explains a score
// of NaN but not an infinite one.
bool has_bad_values(const Batch& batch, bool counts_nan = true) {
  return std::ranges::any_of(batch, [&](const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_floating_point()) return false;
    const at::Tensor values = tensor.to_dense();
    return values.isposinf().any().item<bool>() || (counts_nan && values.isnan().any().item<bool>());
  });
}

}  // namespace

void MetricAccumulator::add(const Batch& batch, const std::optional<Scores>& scores, bool warns) {
  ++batches_;
  if (!scores || scores->count == 0 || scores->means.empty()) {
    ++left_out_;
    without_scores_ += has_bad_values(batch) ? 0 : 1;
    return;
  }
  const double count = scores->count.value_or(std::max<int64_t>(rows_of(batch), 1));
  check_positive("the count of a batch's scores", count);
  const bool has_finite_loss = scores->means.contains("loss") && is_finite(scores->means.at("loss"));
  bool is_used = false;
  for (const auto& [name, value] : scores->means) {
    auto& [sum, total] = sums_and_counts_[name];
    // A score that is not finite is dropped only if the model is not to blame for it.
    const bool is_dropped =
        !is_finite(value) && ((is_nan(value) && has_finite_loss) || has_bad_values(batch, is_nan(value)));
    if (!is_dropped) {
      if (warns && is_nan(value) && !is_nan(sum)) {
        TORCH_WARN("ampguard: this validation's ", name,
                   " is NaN, because it is for a batch that holds none. If that batch has nothing to score, give it a "
                   "count of 0.");
      }
      sum += value * count;
      total += count;
      is_used = true;
    } else if (warns) {
      TORCH_WARN("ampguard: a validation batch was left out of ", name, ", which is ", value, " for it");
    }
  }
  left_out_ += is_used ? 0 : 1;
}

void MetricAccumulator::score(torch::nn::Module& model, at::Device device, const Batches& batches,
                              const ValidationFunction& function, bool warns) {
  const at::NoGradGuard no_grad;
  const ScopeGuard modes = keep_modes(model);
  SideEffectGuard side_effects(model, device);
  model.eval();
  batches.for_each_in_epoch(0, [&](const Batch& batch) {
    side_effects.track(batch);
    add(batch, function(batch), warns);
  });
}

ValidationResult MetricAccumulator::reduce(ControlPlane& control_plane) const {
  using Json = nlohmann::json;
  std::string mine;
  Json::to_cbor(Json::array({sums_and_counts_, batches_, left_out_, without_scores_}), mine);
  ValidationResult result;
  Metrics counts;
  int64_t without_scores = 0;
  for (const std::string& message : control_plane.all_gather_text(mine)) {
    const Json theirs = Json::from_cbor(message);
    for (const auto& [name, sum_and_count] : theirs[0].get<decltype(sums_and_counts_)>()) {
      result.metrics[name] += sum_and_count.first;
      counts[name] += sum_and_count.second;
    }
    result.batches += theirs[1].get<int64_t>();
    result.batches_left_out += theirs[2].get<int64_t>();
    without_scores += theirs[3].get<int64_t>();
  }
  for (auto& [name, value] : result.metrics) value = counts[name] > 0 ? value / counts[name] : NAN;
  if (result.batches_left_out == result.batches) result.metrics.clear();
  result.batches_without_scores = without_scores;
  return result;
}

void save_result(ValidationResult result, const StateWriter& out) {
  int64_t is_best = result.is_best ? 1 : 0;
  out.add(counts_in(result));
  out.add(Counts{{"is_best", &is_best}});
  if (result.batches_without_scores) out.add(Counts{{"batches_without_scores", &*result.batches_without_scores}});
  for (const auto& [name, value] : result.metrics) out.in("metric").add(name, value);
}

std::optional<ValidationResult> saved_result(const StateReader& in) {
  if (!in.has("batches")) return std::nullopt;
  in.skip_all();
  ValidationResult result;
  int64_t is_best = 0;
  in.read(counts_in(result));
  in.read({{"is_best", &is_best}});
  result.is_best = is_best != 0;
  if (in.has("batches_without_scores")) in.read({{"batches_without_scores", &result.batches_without_scores.emplace()}});
  for (const std::string& name : in.in("metric").tensors().keys()) result.metrics[name] = in.in("metric").number(name);
  return result;
}

}  // namespace ampguard::internal
