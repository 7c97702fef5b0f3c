#include "ampguard/train/internal/batch_loop.h"

#include <cmath>

#include "ampguard/amp/internal/anomaly_mode.h"
#include "ampguard/base/internal/modules.h"
#include "ampguard/base/internal/precision.h"
#include "ampguard/diagnose/internal/anomaly.h"
#include "ampguard/script/internal/script_watch.h"
#include "ampguard/train/internal/forward_check.h"

namespace ampguard::internal {
namespace {

// A loader may reuse its tensors, and a loss function may change them.
Batch copy_of(const Batch& batch) {
  Batch copy;
  for (const at::Tensor& tensor : batch) copy.push_back(tensor.defined() ? tensor.detach().clone() : tensor);
  return copy;
}

Batch without_rows(const Batch& batch) {
  Batch emptied;
  for (const at::Tensor& tensor : batch) {
    const bool has_rows = tensor.defined() && tensor.layout() == at::kStrided && tensor.dim() > 0;
    emptied.push_back(has_rows ? tensor.detach().narrow(0, 0, 0).clone() : tensor);
  }
  return emptied;
}

constexpr const char* kInLoss = "the loss function or the veto";
constexpr const char* kInStep = "the optimizer's step()";

}  // namespace

void BatchLoop::backward(const Loss& loss, bool watched) {
  TORCH_CHECK(loss.mean.requires_grad(),
              "ampguard: the loss has no graph, so nothing can be trained on it. It depends on no parameter "
              "that requires a gradient, or was computed under a NoGradGuard. Return no loss to leave a batch out.");
  run_.peers->before_backward(loss, /*undecided=*/watched);
  // On the mean, and weighted afterwards: backward on a sum over many tokens would overflow fp16.
  run_.scaler.scale(loss.mean).backward({}, /*retain_graph=*/watched);
}

// Whether backward and the step can be queued before the host has seen the loss. On the CPU that would gain nothing.
bool BatchLoop::can_run_ahead(const Loss& loss, bool watched) const {
  const Callbacks& callbacks = run_.options.callbacks;
  if (!run_.device.is_cuda() || loss.mean.device() != run_.device || loss.mean.is_leaf() || !closes_window())
    return false;
  if (watched || callbacks.veto || callbacks.before_step || run_.options.ranks) return false;
  // What a bad batch adds to a gradient that is not the Trainer's to clear would stay there.
  const Tensors others = distinct(leaves_of(graph_behind({loss.mean})), parameters_of(run_.optimizer));
  return others.empty() || distinct(others, run_.model.parameters()).empty();
}

// Takes the window's step as though this micro-batch counted, so that one wait brings both its loss and the verdict. If
// the check fails, the device calls the step off, and all is as it was after backward.
void BatchLoop::step_ahead(const ForwardCheck& check, double weight) {
  // What throws here does so again when the window closes.
  if (error_of([&] { prepare_step(); })) return;
  const Tensors parameters = parameters_of(run_.optimizer);
  Tensors gradients;
  for (const at::Tensor& parameter : parameters) gradients.push_back(parameter.grad());
  OnExit call_off([&] {
    run_.scaler.abandon();
    for (size_t index = 0; index < parameters.size(); ++index) parameters[index].mutable_grad() = gradients[index];
  });

  Window closing;
  std::tie(closing.batches, closing.total_count, closing.sums, closing.only_if_finite) =
      std::tie(run_.window.batches, run_.window.total_count, run_.window.sums, check.witness());
  run_.peers->add_to(closing, weight, /*closes=*/true);
  ScalerAccess::step_only_if_finite(run_.scaler, check.witness());
  StepAhead step;
  step.error = error_of([&] {
    const OnExit guard = run_.inside(kInStep);
    step.result = run_.peers->step(closing);
  });
  if (step.result) step.result->stalled();  // the wait
  if (!check.witness_is_finite()) return;
  ahead_ = step;
  call_off.release();
}

BatchLoop::Fate BatchLoop::forward_and_backward(const Batch& batch, bool watched, const BufferSnapshot& buffers) {
  Fate fate{.rows = rows_of(batch)};
  const auto ends_as = [&](BatchStatus status) {
    fate.status = status;
    return fate;
  };
  const int64_t calls_of_scale = ScalerAccess::calls_of_scale(run_.scaler);
  const std::optional<Loss> loss = run_.evaluate(batch);
  if (!loss) return fate;
  const ForwardCheck check(loss->mean, run_.model);
  const bool runs_ahead = can_run_ahead(*loss, watched);
  const int64_t calls_in_forward = ScalerAccess::calls_of_scale(run_.scaler) - calls_of_scale;
  // An error in the backward pass of a batch that is left out does not count.
  const std::exception_ptr backward_error = runs_ahead ? error_of([&] { backward(*loss, watched); }) : nullptr;
  if (runs_ahead && !backward_error) step_ahead(check, loss->weight());
  fate.loss = check.loss();
  fate.count = loss->count;
  fate.weight = loss->weight();
  if (!std::isfinite(fate.loss)) {
    // As a gradient penalty does, for its inner gradient.
    fate.spoiled_by_scale = calls_in_forward > 0 && ScalerAccess::can_back_off(run_.scaler);
    return ends_as(BatchStatus::kNonFiniteLoss);
  }
  // An infinite variance normalises to zeros, so the loss does not show it, and no later batch would undo it.
  if (!check.witness_is_finite() && !std::ranges::all_of(running_variances(run_.model), all_finite) &&
      !buffers.still_finite())
    return ends_as(BatchStatus::kNonFiniteStatistics);
  if (run_.options.callbacks.veto && run_.options.callbacks.veto(batch, fate.loss))
    return ends_as(BatchStatus::kVetoed);

  if (backward_error) std::rethrow_exception(backward_error);
  if (!runs_ahead) backward(*loss, watched);
  anomaly_ = watched ? find_anomaly(loss->mean, parameters_of(run_.optimizer)) : "";
  if (!anomaly_.empty()) return ends_as(BatchStatus::kAnomalous);
  run_.peers->keep_gradients(fate.weight);
  return ends_as(BatchStatus::kUsed);
}

BatchLoop::Fates BatchLoop::run_micro_batch(const Batch* batch) {
  run_.random.go_on_from_here();
  if (!window_began_) window_began_ = Clock::now();
  if (!first_batch_began_) first_batch_began_ = window_began_;
  const OnExit guard = run_.inside(kInLoss);
  const bool may_run_again = run_.options.retry_overflow || run_.random.has_given_back();
  const Batch kept = may_run_again && batch != nullptr ? copy_of(*batch) : Batch();
  const Tensors parameters = parameters_of(run_.optimizer);
  clear_gradients(parameters);
  const Traces traces(run_.model, run_.device);
  RandomSnapshot drawn_from = traces.random;
  OnExit on_error([&] {
    clear_gradients(parameters);
    traces.restore();
  });

  const bool watched = run_.options.detect_anomaly || libtorch_checks_for_nan();
  const OnExit quiet = quieten_anomalies();
  const auto pass = [&] {
    if (batch == nullptr) return Fate{.status = BatchStatus::kNoData};
    const Fate first = forward_and_backward(*batch, watched, traces.buffers);
    const auto fresh = first.is_left_out() ? run_.random.past_returned_numbers(traces.random) : std::nullopt;
    if (!fresh) return first;
    run_.peers->drop_gradients();
    traces.buffers.restore();
    (drawn_from = *fresh).restore();
    return forward_and_backward(copy_of(kept), watched, traces.buffers);
  };
  Window& window = run_.window;
  const bool closes = closes_window();
  Fates fates = run_.peers->pass(Call::kBatch, pass, &window, closes);
  const Fate& mine = fates[run_.meetings.rank()];
  if (mine.status == BatchStatus::kUsed) {
    if (!ahead_) run_.peers->add_to(window, mine.weight, closes);
    if (!window.buffers_at_start) window.buffers_at_start = traces.buffers;
    if (run_.options.retry_overflow) window.kept.push_back({kept, drawn_from});
    run_.random.keep();
  } else {
    clear_gradients(parameters);
    traces.buffers.restore();
    if (run_.options.give_back_random_numbers) run_.random.give_back(traces.random);
  }
  on_error.release();
  return fates;
}

StepResult BatchLoop::step_on(const Window& closing) {
  const OnExit even_on_error([&] { run_.scaler.abandon(); });
  const OnExit guard = run_.inside(kInStep);
  const StepAhead ahead = std::exchange(ahead_, std::nullopt).value_or(StepAhead());
  if (ahead.error) std::rethrow_exception(ahead.error);
  StepResult step = ahead.result ? *ahead.result : run_.peers->step(closing);
  run_.scaler.update();
  return step;
}

StepResult BatchLoop::retry(const Window& closing, const StepResult& overflow) {
  // Enough to halve the largest scale down to the smallest.
  constexpr int kMostRetries = 256;
  const OnExit guard = run_.inside(kInLoss);
  const OnExit give_back([random = RandomSnapshot(run_.device)] { random.restore(); });
  // A NaN of the model's own must not take the scale all the way down.
  OnExit one_backoff([&, state = run_.scaler.state()] { run_.scaler.load_state(state); });
  const OnExit quiet = quieten_anomalies();

  struct Rerun {
    bool lost_a_loss = false;
  };
  for (int retries = 0; retries < kMostRetries && run_.scaler.state().floor_streak == 0; ++retries) {
    if (closing.buffers_at_start) closing.buffers_at_start->restore();
    clear_gradients(parameters_of(run_.optimizer));
    Window again;
    again.buffers_at_start = closing.buffers_at_start;
    const auto run_again = [&] {
      for (const Window::Kept& kept : closing.kept) {
        kept.random.restore();
        const std::optional<Loss> loss = run_.evaluate(copy_of(kept.batch));
        if (!loss) return Rerun{.lost_a_loss = true};
        backward(*loss, /*watched=*/false);
        run_.peers->keep_gradients(loss->weight());
        run_.peers->add_to(again, loss->weight(), /*closes=*/false);
      }
      return Rerun{};
    };
    if (std::ranges::any_of(run_.peers->pass(Call::kStep, run_again, &again), &Rerun::lost_a_loss)) return overflow;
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

void BatchLoop::prepare_step() {
  run_.averages.follow_optimizer();
  if (run_.follows_the_schedule()) run_.schedule.follow_groups();
}

StepResult BatchLoop::close_window() {
  if (!ahead_) prepare_step();
  const Window closing = run_.window.close();
  bool applied = false;
  const OnExit tidy_up([&] {
    clear_gradients(parameters_of(run_.optimizer));
    clear_gradients(run_.model.parameters());
    run_.position.applied_steps += applied ? 1 : 0;
    ++(applied ? run_.epoch.so_far.steps_applied : run_.epoch.so_far.steps_skipped);
    if (!applied && closing.buffers_at_start) closing.buffers_at_start->restore();
  });

  const GradScalerState scale_before = run_.scaler.state();
  StepResult step = step_on(closing);
  if (run_.options.retry_overflow && step.non_finite_elements() > 0) step = retry(closing, step);
  run_.overflowed_scale = step.non_finite_elements() > 0 ? std::optional(step.scale()) : std::nullopt;
  applied = !step.stalled() && step.applied();
  step = StepResult(step, progress_after(closing, applied));
  if (applied && run_.follows_the_schedule()) run_.schedule.owe_a_step(ScheduleBy::kAppliedStep);
  if (!step.stalled()) run_.untold.step = step;
  // Only now, because the window's gradients carried the old scale.
  if (closing.spoiled_by_scale > 0 && step.non_finite_elements() == 0 && step.scale() == scale_before.scale) {
    ScalerAccess::back_off_from(run_.scaler, scale_before);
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
  const Fates fates = run_micro_batch(batch);
  std::vector<std::string> anomalies;
  if (std::ranges::any_of(fates, &Fate::is_anomalous)) anomalies = run_.meetings.share(anomaly_);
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
  if (result.step) result.step->outcome();  // throws if training has stalled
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
  if (!is_first) return take_turn(&batch);
  const OnExit watch = watch_for_bare_scripts();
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
  step.outcome();  // throws if training has stalled
  tell_of_step();
  return step;
}

}  // namespace ampguard::internal
