// The passes of a run that take no step: validation, and the refresh of BatchNorm.
#include "ampguard/averaging/batch_norm.h"
#include "ampguard/train/internal/run.h"
#include "ampguard/weights/swapped_weights.h"
#include "kernels/ieee.h"

namespace ampguard::internal {

NamedTensors Run::weights_of(Weights kind) {
  if (kind == Weights::kFinal) kind = options.swa ? Weights::kSwa : Weights::kLive;
  if (kind == Weights::kEma) return stepper->as_weights_of(model, stepper->own_ema());
  TORCH_CHECK_VALUE(kind == Weights::kLive || options.swa, "ampguard: there are no SWA weights without the option swa");
  const bool averaged = kind == Weights::kSwa && averages.average().count() > 0;
  return stepper->as_weights_of(model, averaged ? averages.average().weights() : stepper->own_weights(model));
}

void Run::refresh_statistics(const Batches& batches) {
  const auto forward = [&](const Batch& batch) {
    const std::optional<Loss> loss = evaluate(batch);
    if (!loss) return false;
    const auto value = loss->mean.item<double>();
    return is_finite(value) && !(options.callbacks.veto && options.callbacks.veto(batch, value));
  };
  const BufferSnapshot before(model);
  OnExit on_error([&] { before.restore(); });
  const std::vector<double> counted =
      peers->pass(Call::kRefresh, [&] { return static_cast<double>(refresh_batch_norm(model, batches, forward)); });
  on_error.release();
  peers->merge_buffers(before.saved(), counted);
}

ValidationResult Run::validate(const Batches& batches, const ValidationOptions& how) {
  const OnExit guard = inside("validate()");
  meetings.meet(Call::kValidate);
  std::optional<SwappedWeights> averaged;
  if (how.weights == Weights::kEma || how.weights == Weights::kSwa) averaged.emplace(model, weights_of(how.weights));
  std::optional<OnExit> live_statistics;
  if (how.refresh_batch_norm_on) {
    live_statistics.emplace([before = BufferSnapshot(model)] { before.restore(); });
    refresh_statistics(*how.refresh_batch_norm_on);
  }

  const auto score = [&](const Batch& batch) -> std::optional<Scores> {
    if (how.function) {
      const Autocast autocast(device, options.precision);
      return how.function(batch);
    }
    const std::optional<Loss> loss = evaluate(batch);
    return loss ? std::optional(Scores({{"loss", loss->mean.item<double>()}}, loss->weight())) : std::nullopt;
  };
  Tally tally;
  peers->pass(Call::kValidate, [&] {
    tally.score(model, device, batches, score, /*warns=*/options.on_bad_batch != BadBatchPolicy::kSilent);
    return Present();
  });
  ValidationResult result = tally.over_all(meetings);
  result.applied_steps = position.applied_steps;
  if (how.summarize) {
    meetings.together(Call::kValidate, [&] {
      if (!result.metrics.empty()) how.summarize(result.metrics);
    });
  }
  return result;
}

}  // namespace ampguard::internal
