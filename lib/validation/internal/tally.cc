#include "ampguard/validation/internal/tally.h"

#include <c10/core/GradMode.h>

#include <nlohmann/json.hpp>

#include "ampguard/base/internal/checks.h"
#include "ampguard/base/internal/libtorch_private.h"
#include "ampguard/base/internal/snapshots.h"
#include "kernels/ieee.h"

namespace ampguard::internal {
namespace {

Counts counts_in(ValidationResult& result) {
  return {{"batches", &result.batches},
          {"batches_left_out", &result.batches_left_out},
          {"places_left_out", &result.places_left_out},
          {"applied_steps", &result.applied_steps}};
}

}  // namespace

void Tally::add(const std::optional<Scores>& scores, bool warns) {
  const int64_t place = batches_++;
  if (!scores || scores->count == 0 || scores->means.empty()) {
    left_out_.push_back(place);
    return;
  }
  check_positive("the count of a batch's scores", scores->count);
  for (const auto& [name, value] : scores->means) {
    if (is_finite(value)) continue;
    left_out_.push_back(place);
    if (warns) {
      TORCH_WARN("ampguard: a validation batch was left out: its ", name, " is ", value);
    }
    return;
  }
  for (const auto& [name, value] : scores->means) {
    sums_and_counts_[name].first += value * scores->count;
    sums_and_counts_[name].second += scores->count;
  }
}

void Tally::score(torch::nn::Module& model, at::Device device, const Batches& batches,
                  const ValidationFunction& function, bool warns) {
  const at::NoGradGuard no_grad;
  const OnExit modes = keep_modes(model);
  const OnExit put_back = leave_no_traces(model, device);
  model.eval();
  batches.for_each([&](const Batch& batch) { add(function(batch), warns); });
}

ValidationResult Tally::over_all(Meetings& meetings) const {
  using Json = nlohmann::json;
  std::string mine;
  Json::to_cbor(Json::array({sums_and_counts_, batches_, left_out_}), mine);
  ValidationResult result;
  Metrics counts;
  uint64_t places = 0;
  for (int64_t rank = 0; const std::string& message : meetings.share(mine)) {
    const Json theirs = Json::from_cbor(message);
    for (const auto& [name, sum_and_count] : theirs[0].get<decltype(sums_and_counts_)>()) {
      result.metrics[name] += sum_and_count.first;
      counts[name] += sum_and_count.second;
    }
    result.batches += theirs[1].get<int64_t>();
    result.batches_left_out += std::ssize(theirs[2]);
    for (const int64_t place : theirs[2]) {
      const std::array where = {rank + 1, place};
      places = crc64(places, where.data(), sizeof(where));
    }
    ++rank;
  }
  for (auto& [name, value] : result.metrics) value /= counts[name];
  result.places_left_out = static_cast<int64_t>(places >> 1);
  return result;
}

void save_result(ValidationResult result, const StateWriter& out) {
  int64_t is_best = result.is_best ? 1 : 0;
  out.add(counts_in(result));
  out.add(Counts{{"is_best", &is_best}});
  for (const auto& [name, value] : result.metrics) out.in("metric").add(name, value);
}

std::optional<ValidationResult> saved_result(const StateReader& in) {
  if (!in.has("batches")) return std::nullopt;
  ValidationResult result;
  int64_t is_best = 0;
  in.read(counts_in(result));
  in.read({{"is_best", &is_best}});
  result.is_best = is_best != 0;
  for (const std::string& name : in.in("metric").all().keys()) result.metrics[name] = in.in("metric").number(name);
  return result;
}

}  // namespace ampguard::internal
