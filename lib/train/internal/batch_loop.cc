#include "ampguard/train/internal/batch_loop.h"

#include <numeric>

#include "ampguard/optim/schedules.h"
#include "ampguard/train/internal/before_step.h"

namespace ampguard::internal {
namespace {

Batch without_rows(const Batch& batch) {
  Batch emptied;
  for (const at::Tensor& tensor : batch) {
    const bool has_rows = tensor.defined() && tensor.layout() == at::kStrided && tensor.dim() > 0;
    emptied.push_back(has_rows ? tensor.detach().narrow(0, 0, 0).clone() : tensor);
  }
  return emptied;
}

std::unique_ptr<GradientSync> start_ranks(const ParallelPlan& plan, RankConsistency& consistency) {
  consistency.start();
  return GradientSync::of(plan);
}

}  // namespace

BatchLoop::BatchLoop(TrainerContext& context, Reporter& reporter, std::function<void()> begin_training)
    : context_(context),
      sync(start_ranks(plan_, consistency)),
      reporter_(reporter),
      begin_training_(std::move(begin_training)) {
  buffers.mark_merged();
}

StepResult BatchLoop::step_on(const GradientAccumulator& closing) {
  LossScale& scale = *context_.loss_scale;
  const ScopeGuard even_on_error([&] { scale.abandon(); });
  const ScopeGuard guard = context_.inside("the optimizer's step()");
  StepResult step = sync->step(closing, [&](const Tensors& holders, const std::vector<double>& counts) {
    const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
    ScaleInputs inputs = scale.step_inputs();
    inputs.divisor = total > 0 ? total : 1;
    inputs.already_unscaled = context_.options.callbacks.before_step != nullptr;
    if (inputs.already_unscaled) run_before_step(context_, holders, std::exchange(inputs.divisor, 1), inspection_);
    buffers.prepare_merge(counts);
    const SharedDecision decision = context_.adapter->step(inputs);
    scale.record(decision);
    return StepResult(decision);
  });
  if (step.non_finite_elements() == 0 && step.applied()) {
    // A write that the host could not see is refused only now, when the step has been taken.
    ScopeGuard on_error([&] { context_.adapter->step_failed_midway() = true; });
    buffers.merge();
    on_error.release();
  }
  scale.update();
  return step;
}

StepResult BatchLoop::retry(const GradientAccumulator& closing, const StepResult& overflow) {
  // That is enough to halve the largest scale down to the smallest.
  constexpr int kMostRetries = 256;
  LossScale& scale = *context_.loss_scale;
  // A NaN of the model's own must not take the scale all the way down.
  ScopeGuard one_backoff([&, state = scale.state()] { scale.load_state(state); });
  for (int retries = 0; retries < kMostRetries && scale.state().floor_streak == 0; ++retries) {
    buffers.roll_back();
    const std::optional<GradientAccumulator> again = micro_batches_.run_again(closing);
    if (!again) break;
    if (StepResult step = step_on(*again); step.non_finite_elements() == 0) {
      one_backoff.release();
      return step;
    }
  }
  return overflow;
}

StepProgress BatchLoop::progress_after(const GradientAccumulator& closing, bool applied) {
  const Clock::time_point now = Clock::now();
  const auto since = [&](std::optional<Clock::time_point> then) { return Seconds(now - then.value_or(now)).count(); };
  const std::vector<double> rates = context_.rates();
  return {.number = progress.applied_steps + (applied ? 1 : 0),
          .loss = closing.loss_count > 0 ? std::optional(closing.loss_sum / closing.loss_count) : std::nullopt,
          .rate = rates.at(0),
          .rates = rates,
          .seconds = since(std::exchange(window_began_, std::nullopt)),
          .elapsed_seconds = since(first_batch_began_)};
}

StepResult BatchLoop::close_window() {
  averages.before_step(epoch.number());
  if (!averages.sets_the_rates_of(epoch.number())) context_.adapter->rates().follow_groups(context_.optimizer);
  const GradientAccumulator closing = window.close();
  bool applied = false;
  const ScopeGuard tidy_up([&] {
    clear_gradients(context_.parameters());
    clear_gradients(context_.model.parameters());
    ++(applied ? epoch.so_far.steps_applied : epoch.so_far.steps_skipped);
    progress.applied_steps += applied ? 1 : 0;
    if (applied) progress.is_validated = 0;
    if (!applied) buffers.roll_back();
    buffers.end_window();
  });

  const GradScalerState scale_before = context_.loss_scale->state();
  StepResult step = step_on(closing);
  if (context_.options.retry_overflow && step.non_finite_elements() > 0) step = retry(closing, step);
  progress.overflowed_scale = step.non_finite_elements() > 0 ? std::optional(step.scale()) : std::nullopt;
  applied = !step.stalled() && step.applied();
  step = StepResult(step, progress_after(closing, applied));
  if (!step.stalled()) {
    pending.step = step;
    pending.add_first({Action::kOnStep});
  }
  if (applied) schedule(ScheduleBy::kAppliedStep);
  // It comes only now, because the window's gradients carried the old scale.
  if (closing.spoiled_by_scale > 0 && step.non_finite_elements() == 0 && step.scale() == scale_before.scale)
    context_.loss_scale->back_off_from(scale_before);
  return step;
}

void BatchLoop::schedule(ScheduleBy unit) {
  const TrainerOptions& options = context_.options;
  if (options.scheduler == nullptr || options.schedule_by != unit || averages.sets_the_rates_of(epoch.number())) return;
  pending.add_first({Action::kStepScheduler});
  scheduler_stepped_locally_ = false;
}

// If the scheduler throws, the rates are as they were and its step is still pending.
void BatchLoop::step_scheduler() {
  if (!pending.is_next(Action::kStepScheduler)) return;
  context_.control_plane.run_on_all(SyncPoint::kSchedule, [&] {
    if (scheduler_stepped_locally_) return;
    const ScopeGuard guard = context_.inside("the scheduler");
    ScopeGuard on_error([&, rates = context_.rates()] {
      for (size_t group = 0; group < rates.size(); ++group)
        context_.optimizer.param_groups()[group].options().set_lr(rates[group]);
    });
    // The Trainer knows that the step is due, also when a load has come between.
    auto* ours = dynamic_cast<Schedule*>(context_.options.scheduler);
    ours != nullptr ? ours->advance() : context_.options.scheduler->step();
    on_error.release();
    scheduler_stepped_locally_ = true;
  });
  pending.take(Action::kStepScheduler);
}

void BatchLoop::run_pending() {
  step_scheduler();
  if (!pending.take(Action::kOnStep)) return;
  const std::optional<StepResult> step = std::exchange(pending.step, std::nullopt);
  context_.control_plane.run_on_all(SyncPoint::kCallback, [&] {
    if (step && context_.options.callbacks.on_step) context_.options.callbacks.on_step(*step);
  });
}

void BatchLoop::begin_call(const char* call) {
  context_.check_ready_for(call);
  TORCH_CHECK(!pending.is_next(Action::kSaveBest), "ampguard: ", call,
              "() would change the best weights before they are in save_best_to. Call fit() first.");
  begin_training_();
  averages.restore_live_weights(context_.control_plane);
  run_pending();
}

void BatchLoop::after_step(const StepResult& step) {
  reporter_.step(step, epoch.number());
  track_idle_windows(step);
  step_scheduler();
}

std::optional<BatchResult> BatchLoop::iterate(const Batch* batch, const std::function<void()>& on_counted) {
  const RankConsistency::Turn turn = consistency.begin_iteration(batch != nullptr, buffers.were_counters_written());
  if (!turn.any_has_a_batch) return std::nullopt;
  if (turn.any_has_written_counters) buffers.follow_resets();
  if (!window_began_) window_began_ = Clock::now();
  if (!first_batch_began_) first_batch_began_ = window_began_;
  const auto [results, anomaly] = micro_batches_.take(batch, window, turn.ranks_share_a_seed);
  std::vector<std::string> anomalies;
  if (std::ranges::any_of(results, &MicroBatchResult::is_anomalous))
    anomalies = context_.control_plane.all_gather_text(anomaly);
  const MicroBatchResult& mine = results[context_.control_plane.rank()];
  BatchResult result{.index = progress.batches_seen,
                     .status = mine.status,
                     .loss = mine.count > 0 ? std::optional(mine.loss) : std::nullopt,
                     .count = mine.count};
  count(results);
  if (on_counted) on_counted();
  if (++window.batches >= context_.options.accumulate) result.step = close_window();
  buffers.end_batch();
  reporter_.batch(result, epoch.so_far);
  if (result.step) after_step(*result.step);

  context_.control_plane.run_on_all(SyncPoint::kCallback, [&] {
    if (!context_.options.callbacks.on_batch) return;
    if (context_.control_plane.size() > 1 && batch != nullptr) no_rows_ = without_rows(*batch);
    context_.options.callbacks.on_batch(batch != nullptr ? *batch : no_rows_, result);
  });
  if (result.step) result.step->throw_if_stalled();
  run_pending();
  report_bad_batches(results, result.index, anomalies);
  return result;
}

BatchResult BatchLoop::train_batch(const Batch& batch, const std::function<void()>& on_counted) {
  begin_call("train_batch");
  return iterate(&batch, on_counted).value_or(BatchResult());
}

bool BatchLoop::train_without_batch(const std::function<void()>& on_counted) {
  begin_call("finish_data");
  return iterate(nullptr, on_counted).has_value();
}

std::optional<StepResult> BatchLoop::finish_window() {
  begin_call("finish_window");
  if (context_.control_plane.on_any_rank(SyncPoint::kFinishWindow, buffers.were_counters_written()))
    buffers.follow_resets();
  if (window.batches == 0) return std::nullopt;
  StepResult step = close_window();
  after_step(step);
  step.throw_if_stalled();
  run_pending();
  return step;
}

}  // namespace ampguard::internal
