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

std::unique_ptr<GradientSync> start_ranks(const ParallelPlan& plan, Consensus& consensus) {
  consensus.start();
  return GradientSync::of(plan);
}

}  // namespace

BatchLoop::BatchLoop(Setup& setup, Reporter& reporter, std::function<void()> begin_run)
    : setup_(setup), sync(start_ranks(plan_, consensus)), reporter_(reporter), begin_run_(std::move(begin_run)) {
  buffers.take_as_merged();
}

StepResult BatchLoop::step_on(const GradientAccumulator& closing) {
  LossScale& scale = *setup_.loss_scale;
  const ScopeGuard even_on_error([&] { scale.abandon(); });
  const ScopeGuard guard = setup_.inside("the optimizer's step()");
  StepResult step = sync->step(closing, [&](const Tensors& holders, const std::vector<double>& counts) {
    const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
    Scaling scaling = scale.scaling();
    scaling.divisor = total > 0 ? total : 1;
    scaling.already_unscaled = setup_.options.callbacks.before_step != nullptr;
    if (scaling.already_unscaled) show_gradients(setup_, holders, std::exchange(scaling.divisor, 1), inspection_);
    buffers.prepare_merge(counts);
    const SharedDecision decision = setup_.adapter->step(scaling);
    scale.note(decision);
    return StepResult(decision);
  });
  if (step.non_finite_elements() == 0 && step.applied()) {
    // A write that the host could not see is refused only now, when the step has been taken.
    ScopeGuard on_error([&] { setup_.adapter->step_was_torn() = true; });
    buffers.merge();
    on_error.release();
  }
  scale.update();
  return step;
}

StepResult BatchLoop::retry(const GradientAccumulator& closing, const StepResult& overflow) {
  // That is enough to halve the largest scale down to the smallest.
  constexpr int kMostRetries = 256;
  LossScale& scale = *setup_.loss_scale;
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
  const std::vector<double> rates = setup_.rates();
  return {.number = position.applied_steps + (applied ? 1 : 0),
          .loss = closing.loss_count > 0 ? std::optional(closing.loss_sum / closing.loss_count) : std::nullopt,
          .rate = rates.at(0),
          .rates = rates,
          .seconds = since(std::exchange(window_began_, std::nullopt)),
          .elapsed_seconds = since(first_batch_began_)};
}

StepResult BatchLoop::close_window() {
  averages.before_step(epoch.number());
  if (!averages.sets_the_rates_of(epoch.number())) setup_.adapter->rates().follow_groups(setup_.optimizer);
  const GradientAccumulator closing = window.close();
  bool applied = false;
  const ScopeGuard tidy_up([&] {
    clear_gradients(setup_.parameters());
    clear_gradients(setup_.model.parameters());
    ++(applied ? epoch.so_far.steps_applied : epoch.so_far.steps_skipped);
    position.applied_steps += applied ? 1 : 0;
    if (applied) position.is_scored = 0;
    if (!applied) buffers.roll_back();
    buffers.end_window();
  });

  const GradScalerState scale_before = setup_.loss_scale->state();
  StepResult step = step_on(closing);
  if (setup_.options.retry_overflow && step.non_finite_elements() > 0) step = retry(closing, step);
  position.overflowed_scale = step.non_finite_elements() > 0 ? std::optional(step.scale()) : std::nullopt;
  applied = !step.stalled() && step.applied();
  step = StepResult(step, progress_after(closing, applied));
  if (!step.stalled()) {
    pending.step = step;
    pending.add_first({Action::kTellOfStep});
  }
  if (applied) schedule(ScheduleBy::kAppliedStep);
  // It comes only now, because the window's gradients carried the old scale.
  if (closing.spoiled_by_scale > 0 && step.non_finite_elements() == 0 && step.scale() == scale_before.scale)
    setup_.loss_scale->back_off_from(scale_before);
  return step;
}

void BatchLoop::schedule(ScheduleBy unit) {
  const TrainerOptions& options = setup_.options;
  if (options.scheduler == nullptr || options.schedule_by != unit || averages.sets_the_rates_of(epoch.number())) return;
  pending.add_first({Action::kStepScheduler});
  scheduler_has_stepped_here_ = false;
}

// If the scheduler throws, the rates are as they were and its step is still pending.
void BatchLoop::step_scheduler() {
  if (!pending.is_next(Action::kStepScheduler)) return;
  setup_.control_plane.run_on_all(Call::kSchedule, [&] {
    if (scheduler_has_stepped_here_) return;
    const ScopeGuard guard = setup_.inside("the scheduler");
    ScopeGuard on_error([&, rates = setup_.rates()] {
      for (size_t group = 0; group < rates.size(); ++group)
        setup_.optimizer.param_groups()[group].options().set_lr(rates[group]);
    });
    // The Trainer knows that the step is due, also when a load has come between.
    auto* ours = dynamic_cast<Schedule*>(setup_.options.scheduler);
    ours != nullptr ? ours->advance() : setup_.options.scheduler->step();
    on_error.release();
    scheduler_has_stepped_here_ = true;
  });
  pending.take(Action::kStepScheduler);
}

void BatchLoop::catch_up() {
  step_scheduler();
  if (!pending.take(Action::kTellOfStep)) return;
  const std::optional<StepResult> step = std::exchange(pending.step, std::nullopt);
  setup_.control_plane.run_on_all(Call::kCallback, [&] {
    if (step && setup_.options.callbacks.on_step) setup_.options.callbacks.on_step(*step);
  });
}

void BatchLoop::begin_call(const char* call) {
  setup_.check_ready_for(call);
  TORCH_CHECK(!pending.is_next(Action::kSaveBest), "ampguard: ", call,
              "() would change the best weights before they are in save_best_to. Call fit() first.");
  begin_run_();
  averages.go_on_training(setup_.control_plane);
  catch_up();
}

void BatchLoop::after_step(const StepResult& step) {
  reporter_.step(step, epoch.number());
  note_idleness(step);
  step_scheduler();
}

std::optional<BatchResult> BatchLoop::take_turn(const Batch* batch, const std::function<void()>& on_counted) {
  const Consensus::Turn turn = consensus.begin_turn(batch != nullptr, buffers.has_program_written_counters());
  if (!turn.any_has_a_batch) return std::nullopt;
  if (turn.any_has_written_counters) buffers.follow_resets();
  if (!window_began_) window_began_ = Clock::now();
  if (!first_batch_began_) first_batch_began_ = window_began_;
  const auto [fates, anomaly] = micro_batches_.take(batch, window, turn.ranks_share_a_seed);
  std::vector<std::string> anomalies;
  if (std::ranges::any_of(fates, &MicroBatchResult::is_anomalous)) anomalies = setup_.control_plane.share(anomaly);
  const MicroBatchResult& mine = fates[setup_.control_plane.rank()];
  BatchResult result{.index = position.batches_seen,
                     .status = mine.status,
                     .loss = mine.count > 0 ? std::optional(mine.loss) : std::nullopt,
                     .count = mine.count};
  count(fates);
  if (on_counted) on_counted();
  if (++window.batches >= setup_.options.accumulate) result.step = close_window();
  buffers.end_batch();
  reporter_.batch(result, epoch.so_far);
  if (result.step) after_step(*result.step);

  setup_.control_plane.run_on_all(Call::kCallback, [&] {
    if (!setup_.options.callbacks.on_batch) return;
    if (setup_.control_plane.size() > 1 && batch != nullptr) no_rows_ = without_rows(*batch);
    setup_.options.callbacks.on_batch(batch != nullptr ? *batch : no_rows_, result);
  });
  if (result.step) result.step->throw_if_stalled();
  catch_up();
  complain_about(fates, result.index, anomalies);
  return result;
}

BatchResult BatchLoop::train_batch(const Batch& batch, const std::function<void()>& on_counted) {
  begin_call("train_batch");
  return take_turn(&batch, on_counted).value_or(BatchResult());
}

bool BatchLoop::take_empty_turn(const std::function<void()>& on_counted) {
  begin_call("finish_data");
  return take_turn(nullptr, on_counted).has_value();
}

std::optional<StepResult> BatchLoop::finish_window() {
  begin_call("finish_window");
  if (setup_.control_plane.on_any_rank(Call::kFinishWindow, buffers.has_program_written_counters()))
    buffers.follow_resets();
  if (window.batches == 0) return std::nullopt;
  StepResult step = close_window();
  after_step(step);
  step.throw_if_stalled();
  catch_up();
  return step;
}

}  // namespace ampguard::internal
