#include "ampguard/train/internal/evaluator.h"

#include <list>

#include "ampguard/io/swapped_weights.h"
#include "ampguard/optim/refresh_batch_norm.h"
#include "kernels/ieee.h"

namespace ampguard::internal {

NamedTensors Evaluator::shards_of(Weights kind) const {
  OptimizerAdapter& adapter = *context_.adapter;
  if (kind == Weights::kFinal) kind = context_.options.swa ? Weights::kSwa : Weights::kLive;
  if (kind == Weights::kEma) return adapter.local_ema();
  TORCH_CHECK_VALUE(kind == Weights::kLive || context_.options.swa,
                    "ampguard: there are no SWA weights without the option swa");
  if (kind == Weights::kSwa && loop_.swa.average().count() > 0) return loop_.swa.average().weights();
  return adapter.local_weights(adapter.averaged_parameters(context_.model));
}

// The ranks take each batch together, so that a stop on one reaches all. A rank whose data has ended goes on taking
// part in the others' passes.
Batches Evaluator::in_lockstep(const Batches& batches, SyncPoint point, const std::atomic<bool>* stop) {
  return Batches([this, &batches, point, stop](const Batches::Visitor& visit) {
    struct Status {
      bool has_a_batch;
      bool stops;
    };
    bool has_stopped = false;
    const auto iterate = [&](const Batch* batch) {
      if (has_stopped) throw Stopped();
      const std::vector<Status> each =
          context_.control_plane.exchange(point, Status{batch != nullptr, stop != nullptr && *stop});
      if (std::ranges::none_of(each, &Status::has_a_batch)) return false;
      has_stopped = std::ranges::any_of(each, &Status::stops);
      if (has_stopped) throw Stopped();
      loop_.sync.pass(point, [&] {
        if (batch != nullptr) visit(*batch);
        return std::monostate();
      });
      return true;
    };
    context_.control_plane.run_on_all(point, [&] {
      batches.for_each_in_epoch(0, [&](const Batch& batch) { iterate(&batch); });
      while (iterate(nullptr)) {
      }
    });
  });
}

void Evaluator::refresh_statistics(const Batches& batches, const std::atomic<bool>* stop) {
  const auto forward = [&](const Batch& batch) {
    const std::optional<Loss> loss = context_.evaluate(batch);
    if (!loss) return false;
    const auto value = loss->mean.item<double>();
    return is_finite(value) && !(context_.options.callbacks.veto && context_.options.callbacks.veto(batch, value));
  };
  const BufferSnapshot before(context_.model);
  const auto counted =
      static_cast<double>(refresh_batch_norm(context_.model, in_lockstep(batches, SyncPoint::kRefresh, stop), forward));
  const std::vector<double> each = context_.control_plane.exchange(SyncPoint::kRefresh, counted);
  if (context_.options.ranks) BufferMerge(*context_.options.ranks, context_.buffer_rules, before.saved()).run(each);
}

ValidationResult Evaluator::validate(const Batches& batches, const ValidationOptions& how,
                                     const std::atomic<bool>* stop) {
  const ScopeGuard guard = context_.forbid_reentry("validate()");
  context_.control_plane.exchange(SyncPoint::kValidate);
  // The optimizer may also train tensors that are not the model's, such as a loss's temperature.
  torch::nn::Module outside;
  for (size_t index = 0; const at::Tensor& parameter : parameters_outside(context_.model, context_.optimizer))
    outside.register_parameter(std::to_string(index++), parameter, parameter.requires_grad());
  std::list<SwappedWeights> averaged;
  if (how.weights == Weights::kEma || how.weights == Weights::kSwa) {
    const NamedTensors shards = shards_of(how.weights);
    for (torch::nn::Module* module : {&context_.model, &outside})
      averaged.emplace_back(*module, context_.adapter->gather_weights(*module, shards));
  }
  std::optional<ScopeGuard> live_statistics;
  if (how.refresh_batch_norm_on) {
    live_statistics.emplace([before = BufferSnapshot(context_.model)] { before.restore(); });
    refresh_statistics(*how.refresh_batch_norm_on, stop);
  }

  const auto score = [&](const Batch& batch) -> std::optional<Scores> {
    if (how.function) {
      const Autocast autocast(context_.device, context_.options.precision);
      return how.function(batch);
    }
    const std::optional<Loss> loss = context_.evaluate(batch);
    return loss ? std::optional(Scores({{"loss", loss->mean.item<double>()}}, loss->weight())) : std::nullopt;
  };
  MetricAccumulator accumulator;
  accumulator.score(context_.model, context_.device, in_lockstep(batches, SyncPoint::kValidate, stop), score,
                    /*warns=*/context_.options.on_bad_batch != BadBatchPolicy::kSilent);
  ValidationResult result = accumulator.reduce(context_.control_plane);
  result.applied_steps = loop_.progress.applied_steps;
  context_.control_plane.run_on_all(SyncPoint::kValidate, [&] {
    if (how.summarize && !result.metrics.empty()) how.summarize(result.metrics);
  });
  return result;
}

}  // namespace ampguard::internal
