#include "ampguard/train/internal/micro_batch.h"

#include <ATen/ops/stack.h>

#include "ampguard/amp/internal/anomaly_mode.h"
#include "ampguard/amp/internal/unscaling_pass.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/multi_tensor.h"
#include "ampguard/diagnose/internal/backward_trace.h"
#include "ampguard/diagnose/internal/model_checks.h"
#include "kernels/ieee.h"

namespace ampguard::internal {
namespace {

constexpr const char* kInLoss = "the loss function or the veto";

// A batch that may run again is copied, because a loader may reuse its tensors and a loss function may change them.
Batch clone_batch(const Batch& batch) {
  Batch copy;
  for (const at::Tensor& tensor : batch) copy.push_back(tensor.defined() ? tensor.detach().clone() : tensor);
  return copy;
}

struct ForwardCheck {
  double loss = 0;
  bool has_spoiled_statistics = false;
};

// Reads the loss, and whether the pass has overflowed BatchNorm's running variances, in one wait for the device.
ForwardCheck check_forward(const at::Tensor& loss, torch::nn::Module& model, const BufferSnapshot& before) {
  const Tensors variances = running_variances(model);
  if (variances.empty()) return {.loss = loss.item<double>()};
  // An infinite variance can normalise to zeros, so the loss need not show it, and no later batch would undo it.
  MultiTensorReduce multi_reduce(loss.device());
  for (const at::Tensor& variance : variances) multi_reduce.non_finite(variance);
  const at::Tensor has_overflowed = multi_reduce.launch().any();
  if (loss.is_cpu() && !has_overflowed.item<bool>()) return {.loss = loss.item<double>()};
  const at::Tensor both =
      at::stack({loss.detach().reshape({}), has_overflowed.logical_and(before.is_spoiled(loss.device()))}).cpu();
  return {.loss = both[0].item<double>(), .has_spoiled_statistics = both[1].item<double>() != 0};
}

bool is_in_eval_mode(torch::nn::Module& model) {
  return !model.is_training() && std::ranges::none_of(all_modules(model), &torch::nn::Module::is_training);
}

void refuse_fp16() {
  TORCH_CHECK(
      !ThisPass::has_fp16(),
      "ampguard: the loss came through fp16 with no loss scale, where gradients below 3e-8 become zero. Set the "
      "Trainer's option `scaler` to GradScalerOptions{}, or to {.enabled = false} to train with no scale all the "
      "same.");
}

}  // namespace

// An Attempt holds what is needed to undo a micro-batch, or to run it again.
struct MicroBatchRunner::Attempt {
  const GradientAccumulator& window;
  BufferSnapshot buffers;
  RandomScope random;
  RandomSnapshot drawn_from = random.start();
  Batch copy = {};  // This is filled only if the batch may have to run again.
  std::string anomaly = {};
};

std::optional<Loss> MicroBatchRunner::evaluate(const Batch& batch, const GradientAccumulator& window) {
  const bool began_in_eval_mode = is_in_eval_mode(context_.model);
  std::optional<Loss> loss;
  if (has_checked_first_loss_) {
    loss = context_.evaluate(batch);
  } else {
    buffers_.trace_data_buffers(
        batch, [&] { refuse_bare_scripts(context_.parameters(), [&] { loss = context_.evaluate(batch); }); });
    if (loss && loss->mean.requires_grad())
      refuse_untrained_weights(context_.model, context_.parameters(), loss->mean, batch);
    has_checked_first_loss_ = loss.has_value();
  }
  // The loss function may set the mode itself.
  TORCH_CHECK(
      !began_in_eval_mode || !is_in_eval_mode(context_.model) || context_.options.train_in_eval_mode,
      "ampguard: the model is in eval mode, so it would be trained with no dropout and with BatchNorm frozen. Call "
      "train() on it, or set the option train_in_eval_mode if that is meant.");
  if (loss && loss->is_bare && window.bare_counts_once != 0) loss->count = 1;
  return loss;
}

void MicroBatchRunner::run_backward(const Loss& loss, bool keeps_graph, bool runs_again) {
  TORCH_CHECK(loss.mean.requires_grad(),
              "ampguard: the loss has no graph, so nothing can be trained on it. It depends on no parameter "
              "that requires a gradient, or was computed under a NoGradGuard. Return no loss to leave a batch out.");
  sync_.before_backward(loss.mean, loss.weight(), /*undecided=*/keeps_graph);
  // Backward runs on the mean, which is weighted afterwards, because a sum over many tokens would overflow fp16.
  const at::Tensor scaled = context_.loss_scale->times(loss.mean);
  if (!context_.options.scaler && !context_.loss_scale->options().enabled) node_of(scaled).before(refuse_fp16);
  if (!context_.loss_scale->is_always_one()) {
    // Leaves that are not the optimizer's already have their gradients from a batch that runs again.
    UnscalingPlan plan{.unscaler = runs_again ? nullptr : other_leaves_,
                       .scale = context_.loss_scale->current()->next_scale()};
    for (const at::Tensor& parameter : context_.parameters()) plan.left_scaled.insert(identity_of(parameter));
    const GraphNode root = node_of(scaled);
    root.before(
        [root, plan = std::move(plan)]() mutable { unscale_this_pass(graph_behind_nodes({root}), std::move(plan)); });
  }
  scaled.backward({}, /*retain_graph=*/keeps_graph);
}

MicroBatchResult MicroBatchRunner::attempt(const Batch& batch, Attempt& state) {
  const int64_t calls_of_scale = context_.loss_scale->losses_scaled();
  state.random.list_draws_afresh();
  const ScopeGuard even_on_error([&] { keeper_.note_draws(state.drawn_from, state.random); });
  const std::optional<Loss> loss = evaluate(batch, state.window);
  keeper_.latest().loss.reset();
  if (!loss) return {};
  const ForwardCheck check = check_forward(loss->mean, context_.model, state.buffers);
  MicroBatchResult result{.loss = check.loss, .count = loss->count, .weight = loss->weight(), .is_bare = loss->is_bare};
  keeper_.latest().loss = result.loss;
  keeper_.latest().weight = result.weight;
  const auto& veto = context_.options.callbacks.veto;
  if (!is_finite(result.loss)) {
    result.status = BatchStatus::kNonFiniteLoss;
    // A loss that called the scaler, as a gradient penalty does, may have overflowed because of the scale.
    result.spoiled_by_scale =
        context_.loss_scale->losses_scaled() > calls_of_scale && context_.loss_scale->can_back_off();
  } else if (check.has_spoiled_statistics) {
    result.status = BatchStatus::kNonFiniteStatistics;
  } else if (veto && veto(batch, result.loss)) {
    result.status = BatchStatus::kVetoed;
  } else {
    const bool is_watched = context_.options.detect_anomaly || libtorch_checks_for_nan();
    run_backward(*loss, /*keeps_graph=*/is_watched, /*runs_again=*/false);
    state.anomaly = is_watched ? find_anomaly(loss->mean, context_.parameters()) : "";
    result.status = state.anomaly.empty() ? BatchStatus::kUsed : BatchStatus::kAnomalous;
  }
  return result;
}

// A batch that is left out is tried once more if it drew the numbers that the last left-out batch gave back. A batch
// that is not used in the end leaves no trace.
MicroBatchResult MicroBatchRunner::attempt_with_retry(const Batch* batch, Attempt& state) {
  const auto end = [&](const MicroBatchResult& result) {
    sync_.after_backward(result.is_used() ? result.weight : 0);
    if (!result.is_used()) buffers_.put_back(state.buffers);
    return result;
  };
  MicroBatchResult result =
      end(batch != nullptr ? attempt(*batch, state) : MicroBatchResult{.status = BatchStatus::kNoData});
  if (const auto fresh = result.is_left_out() && rollback_.may_rewind(state.random)
                             ? rollback_.state_past_returned(state.random.start())
                             : std::nullopt) {
    (state.drawn_from = *fresh).restore();
    result = end(attempt(clone_batch(state.copy), state));
  }
  if (!result.is_used() && context_.options.give_back_random_numbers) rollback_.give_back(state.random);
  return result;
}

// Ranks that share a seed run the batch on a random stream of their own each, so that their noise differs. The default
// generator stays equal on all of them, because a source may draw the order of its rows from it.
MicroBatchRunner::Outcome MicroBatchRunner::run(const Batch* batch, GradientAccumulator& window,
                                                bool ranks_share_a_seed) {
  if (!ranks_share_a_seed) return run_on_current_stream(batch, window);
  ScopeGuard on_error([this, before = RandomSnapshot(at::kCPU)] {
    if (rollback_.may_rewind()) before.restore();
  });
  const std::shared_ptr<void> own = fork_rng({draw_seed(), static_cast<uint64_t>(context_.control_plane.rank())});
  Outcome outcome = run_on_current_stream(batch, window);
  on_error.release();
  return outcome;
}

MicroBatchRunner::Outcome MicroBatchRunner::run_on_current_stream(const Batch* batch, GradientAccumulator& window) {
  const ScopeGuard guard = context_.forbid_reentry(kInLoss);
  const bool closes = window.batches + 1 >= context_.options.accumulate;
  Attempt state{.window = window, .buffers = BufferSnapshot(context_.model), .random = RandomScope(context_.device)};
  if (batch != nullptr && (context_.options.retry_overflow || rollback_.has_any() || context_.has_sync_batch_norm))
    state.copy = clone_batch(*batch);
  if (batch != nullptr) keeper_.begin_batch(*batch, state.buffers);
  const ScopeGuard keep_statistics([&] {
    if (batch == nullptr) return;
    keeper_.latest().rank = context_.control_plane.rank();
    if (context_.has_sync_batch_norm && context_.options.ranks)
      keeper_.latest().statistics = context_.options.ranks->coordinator().shared_in_last_pass();
  });
  const auto undo = [&, rollback = rollback_] {
    sync_.abandon();
    clear_gradients(context_.parameters());
    buffers_.put_back(state.buffers);
    rollback_ = rollback;
    if (rollback_.may_rewind(state.random)) state.random.rewind();
    state.drawn_from = state.random.start();
  };
  clear_gradients(context_.parameters());
  ScopeGuard on_error(undo);
  const ScopeGuard quiet = suspend_nan_check();
  const auto pass = [&](const Batch* given) {
    return sync_.pass(SyncPoint::kBatch, [&] { return attempt_with_retry(given, state); }, closes ? &window : nullptr);
  };
  MicroBatchResults results = pass(batch);
  while (sync_.has_to_repeat_pass()) {
    undo();
    const Batch again = clone_batch(state.copy);
    results = pass(batch != nullptr ? &again : nullptr);
  }
  // The comparison comes after the pass, which may itself have written to a weight.
  if (closes) consistency_.compare_weights_if_due();

  const MicroBatchResult& mine = results[context_.control_plane.rank()];
  window.has_one_batch = closes && window.batches == 0;
  sync_.accumulate(window, mine.is_used() ? mine.weight : 0, closes);
  on_error.release();
  rollback_.note_other_threads(state.random);
  if (mine.is_used()) {
    buffers_.join_window(state.buffers);
    keeper_.latest().was_used = true;
    if (context_.options.retry_overflow) window.kept.push_back({state.copy, state.drawn_from});
    rollback_.forget();
  }
  return {.results = results, .anomaly = state.anomaly};
}

// The ranks may have kept different numbers of batches, so the loop goes on until the last is done.
std::optional<GradientAccumulator> MicroBatchRunner::run_again(const GradientAccumulator& closing) {
  const ScopeGuard guard = context_.forbid_reentry(kInLoss);
  const ScopeGuard quiet = suspend_nan_check();
  const ScopeGuard go_on([this, now = RandomSnapshot(context_.device)] {
    if (rollback_.may_rewind()) now.restore();
  });
  ScopeGuard on_failure([&] { sync_.abandon(); });
  clear_gradients(context_.parameters());
  GradientAccumulator again;
  again.has_one_batch = closing.has_one_batch;
  for (size_t index = 0; context_.control_plane.on_any_rank(SyncPoint::kStep, index < closing.kept.size()); ++index) {
    // The pass returns the batch's weight, or a negative number if the batch has no loss this time.
    const std::vector<double> weights = sync_.pass(SyncPoint::kStep, [&] {
      if (index >= closing.kept.size()) return 0.0;
      if (rollback_.may_rewind()) closing.kept[index].random.restore();
      const std::optional<Loss> loss = evaluate(clone_batch(closing.kept[index].batch), closing);
      if (!loss) return -1.0;
      run_backward(*loss, /*keeps_graph=*/false, /*runs_again=*/true);
      sync_.after_backward(loss->weight());
      return loss->weight();
    });
    if (std::ranges::min(weights) < 0) return std::nullopt;
    sync_.accumulate(again, weights[context_.control_plane.rank()], /*closes=*/false);
  }
  on_failure.release();
  return again;
}

}  // namespace ampguard::internal
