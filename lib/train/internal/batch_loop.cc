#include "ampguard/train/internal/batch_loop.h"

#include "ampguard/amp/internal/anomaly_mode.h"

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

}  // namespace

StepResult BatchLoop::step_on(const Window& closing) {
  const OnExit even_on_error([&] { run_.loss_scale->abandon(); });
  const OnExit guard = run_.inside(kInStep);
  const StepAhead ahead = std::exchange(ahead_, std::nullopt).value_or(StepAhead());
  if (ahead.error) std::rethrow_exception(ahead.error);
  if (ahead.was_called_off) return *ahead.result;
  StepResult step = ahead.result ? *ahead.result : run_.peers->step(closing);
  run_.loss_scale->update();
  return step;
}

StepResult BatchLoop::retry(const Window& closing, const StepResult& overflow) {
  // Enough to halve the largest scale down to the smallest.
  constexpr int kMostRetries = 256;
  const OnExit guard = run_.inside(kInLoss);
  const OnExit give_back([random = RandomSnapshot(run_.device)] { random.restore(); });
  // A NaN of the model's own must not take the scale all the way down.
  OnExit one_backoff([&, state = run_.loss_scale->state()] { run_.loss_scale->load_state(state); });
  const OnExit quiet = quieten_anomalies();

  struct Rerun {
    bool lost_a_loss = false;
  };
  for (int retries = 0; retries < kMostRetries && run_.loss_scale->state().floor_streak == 0; ++retries) {
    if (closing.buffers_at_start) closing.buffers_at_start->restore();
    clear_gradients(parameters_of(run_.optimizer));
    Window again;
    again.buffers_at_start = closing.buffers_at_start;
    const auto run_again = [&] {
      for (const Window::Kept& kept : closing.kept) {
        kept.random.restore();
        const std::optional<Loss> loss = run_.evaluate(copy_of(kept.batch));
        if (!loss) return Rerun{.lost_a_loss = true};
        run_backward(run_, *loss);
        run_.peers->keep_gradients(loss->weight());
        run_.peers->add_to(again, loss->weight(), /*closes=*/false);
      }
      return Rerun{};
    };
    const OnExit forget([&] { run_.peers->forget_pieces(); });
    if (std::ranges::any_of(run_.peers->pass(Call::kStep, run_again), &Rerun::lost_a_loss)) return overflow;
    run_.peers->add_pieces_to(again);
    if (StepResult step = step_on(again); step.non_finite_elements() == 0) {
      one_backoff.release();
      return step;
    }
  }
  return overflow;
}

StepProgress BatchLoop::progress_after(const Window& closing, bool applied) {
  const Clock::time_point now = Clock::now();
  const auto since = [&](std::optional<Clock::time_point> then) { return Seconds(now - then.value_or(now)).count(); };
  const std::vector<double> rates = run_.rates();
  return {.number = run_.position.applied_steps + (applied ? 1 : 0),
          .loss = closing.loss_count > 0 ? std::optional(closing.loss_sum / closing.loss_count) : std::nullopt,
          .rate = rates.at(0),
          .rates = rates,
          .seconds = since(std::exchange(window_began_, std::nullopt)),
          .elapsed_seconds = since(first_batch_began_)};
}

StepResult BatchLoop::close_window() {
  if (!ahead_) prepare_step(run_);
  const Window closing = run_.window.close();
  bool applied = false;
  const OnExit tidy_up([&] {
    clear_gradients(parameters_of(run_.optimizer));
    clear_gradients(run_.model.parameters());
    run_.position.applied_steps += applied ? 1 : 0;
    ++(applied ? run_.epoch.so_far.steps_applied : run_.epoch.so_far.steps_skipped);
    if (!applied && closing.buffers_at_start) closing.buffers_at_start->restore();
  });

  const GradScalerState scale_before = run_.loss_scale->state();
  StepResult step = step_on(closing);
  if (run_.options.retry_overflow && step.non_finite_elements() > 0) step = retry(closing, step);
  run_.overflowed_scale = step.non_finite_elements() > 0 ? std::optional(step.scale()) : std::nullopt;
  applied = !step.stalled() && step.applied();
  step = StepResult(step, progress_after(closing, applied));
  if (applied && run_.follows_the_schedule()) run_.schedule.owe_a_step(ScheduleBy::kAppliedStep);
  if (!step.stalled()) run_.untold.step = step;
  // Only now, because the window's gradients carried the old scale.
  if (closing.spoiled_by_scale > 0 && step.non_finite_elements() == 0 && step.scale() == scale_before.scale) {
    run_.loss_scale->back_off_from(scale_before);
  }
  return step;
}

void BatchLoop::tell_of_step() {
  const std::optional<StepResult> step = std::exchange(run_.untold.step, std::nullopt);
  if (!step) return;
  run_.meetings.together(Call::kCallback, [&] {
    if (run_.options.callbacks.on_step) run_.options.callbacks.on_step(*step);
  });
}

void BatchLoop::catch_up() {
  run_.switches.note_the_start();
  run_.averages.go_on_training(run_.meetings);
  run_.schedule.settle();
  tell_of_step();
}

BatchResult BatchLoop::take_turn(const Batch* batch) {
  if (!window_began_) window_began_ = Clock::now();
  if (!first_batch_began_) first_batch_began_ = window_began_;
  const MicroBatch::Outcome outcome = MicroBatch::take(run_, batch);
  const Fates& fates = outcome.fates;
  ahead_ = outcome.step;
  std::vector<std::string> anomalies;
  if (std::ranges::any_of(fates, &Fate::is_anomalous)) anomalies = run_.meetings.share(outcome.anomaly);
  const Fate& mine = fates[run_.meetings.rank()];
  BatchResult result{.index = run_.position.batches_seen,
                     .status = mine.status,
                     .loss = mine.count > 0 ? std::optional(mine.loss) : std::nullopt,
                     .count = mine.count};
  count(fates);
  if (++run_.window.batches >= run_.options.accumulate) result.step = close_window();
  run_.reporter.batch(result, run_.epoch.so_far);
  if (result.step) after_step(*result.step);

  run_.meetings.together(Call::kCallback, [&] {
    if (!run_.options.callbacks.on_batch) return;
    if (fates.size() > 1 && batch != nullptr) no_rows_ = without_rows(*batch);
    run_.options.callbacks.on_batch(batch != nullptr ? *batch : no_rows_, result);
  });
  if (result.step) result.step->throw_if_stalled();
  tell_of_step();
  complain_about(fates, result.index, anomalies);
  return result;
}

void BatchLoop::after_step(const StepResult& step) {
  run_.reporter.step(step, run_.epoch.so_far.epoch);
  note_idleness(step);
  run_.schedule.settle();
}

BatchResult BatchLoop::train_batch(const Batch& batch) {
  run_.check_ready_for("train_batch");
  const bool is_first = !std::exchange(has_checked_mode_, true);
  if (is_first && !run_.model.is_training()) {
    TORCH_WARN(
        "ampguard: the model is being trained in eval mode, with no dropout and with BatchNorm frozen; call train() on "
        "it");
  }
  catch_up();
  run_.peers->begin_batch(/*has_one=*/true);
  return take_turn(&batch);
}

void BatchLoop::finish_data(const std::function<bool()>& after_each) {
  run_.check_ready_for("finish_data");
  catch_up();
  while (run_.peers->begin_batch(/*has_one=*/false)) {
    take_turn(nullptr);
    if (!after_each()) return;
  }
}

std::optional<StepResult> BatchLoop::finish_window() {
  run_.check_ready_for("finish_window");
  catch_up();
  run_.meetings.meet(Call::kFinishWindow);
  if (run_.window.batches == 0) return std::nullopt;
  StepResult step = close_window();
  after_step(step);
  step.throw_if_stalled();
  tell_of_step();
  return step;
}

}  // namespace ampguard::internal
