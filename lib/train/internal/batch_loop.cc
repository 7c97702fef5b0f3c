#include "ampguard/train/internal/batch_loop.h"

#include "ampguard/base/internal/modules.h"
#include "ampguard/diagnose/internal/anomaly.h"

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

std::string why_left_out(const std::string& name, BatchStatus status, double loss) {
  const std::string batch = "ampguard: " + name + " was left out: ";
  if (status == BatchStatus::kNoLoss) return batch + "it has no loss";
  if (status == BatchStatus::kVetoed) return batch + "it was vetoed";
  if (status == BatchStatus::kNonFiniteStatistics) return batch + "it overflows BatchNorm's running statistics";
  return c10::str(batch, "its loss is ", loss);
}

}  // namespace

BatchLoop::Fate BatchLoop::forward_and_backward(const Batch& batch, bool watched, const BufferSnapshot& buffers) {
  const std::optional<Loss> loss = run_.evaluate(batch);
  if (!loss) return {};
  const auto value = loss->mean.item<double>();
  const auto fate = [&](BatchStatus status) { return Fate{.status = status, .loss = value, .count = loss->count}; };
  if (!std::isfinite(value)) return fate(BatchStatus::kNonFiniteLoss);
  // An infinite variance normalises to zeros, so the loss does not show it, and no later batch would undo it.
  if (!statistics_are_finite(run_.model) && !buffers.still_finite()) return fate(BatchStatus::kNonFiniteStatistics);
  if (run_.options.callbacks.veto && run_.options.callbacks.veto(batch, value)) return fate(BatchStatus::kVetoed);

  run_.peers->before_backward(*loss, /*undecided=*/watched);
  // On the mean, and weighted afterwards: backward on a sum over many tokens would overflow fp16.
  run_.scaler.scale(loss->mean).backward({}, /*retain_graph=*/watched);
  anomaly_ = watched ? find_anomaly(loss->mean, parameters_of(run_.optimizer)) : "";
  if (!anomaly_.empty()) return fate(BatchStatus::kAnomalous);
  run_.peers->keep_gradients(loss->count);
  return fate(BatchStatus::kUsed);
}

BatchLoop::Fates BatchLoop::run_micro_batch(const Batch* batch) {
  run_.random.loaded.reset();
  mid_batch_ = true;
  const OnExit done([&] { mid_batch_ = false; });
  const Batch kept = run_.options.retry_overflow && batch != nullptr ? copy_of(*batch) : Batch();
  const Tensors parameters = parameters_of(run_.optimizer);
  clear_gradients(parameters);
  const Traces traces(run_.model, run_.device);
  OnExit leave_out([&] {
    clear_gradients(parameters);
    traces.restore();
  });

  const bool watched = run_.options.detect_anomaly || libtorch_checks_for_nan();
  const OnExit quiet = quieten_anomalies();
  const auto pass = [&] {
    if (batch == nullptr) return Fate{.status = BatchStatus::kNoData};
    return forward_and_backward(*batch, watched, traces.buffers);
  };
  Window& window = run_.window;
  const bool closes = window.batches + 1 >= run_.options.accumulate;
  Fates fates = run_.peers->pass(Call::kBatch, pass, &window, closes);
  const Fate& mine = fates[run_.meetings.rank()];
  if (mine.status != BatchStatus::kUsed) return fates;

  run_.peers->add_to(window, mine.count, closes);
  if (!window.buffers_at_start) window.buffers_at_start = traces.buffers;
  if (run_.options.retry_overflow) window.kept.push_back({kept, traces.random});
  leave_out.release();
  return fates;
}

StepResult BatchLoop::step_on(const Window& closing) {
  const OnExit even_on_error([&] { run_.scaler.abandon(); });
  StepResult step = run_.peers->step(closing);
  run_.scaler.update();
  return step;
}

StepResult BatchLoop::retry(const Window& closing, const StepResult& overflow) {
  const RandomSnapshot random(run_.device);
  mid_batch_ = true;
  const OnExit give_back([&] {
    mid_batch_ = false;
    random.restore();
  });
  // A NaN of the model's own must not take the scale all the way down.
  OnExit one_backoff([&, state = run_.scaler.state()] { run_.scaler.load_state(state); });
  const OnExit quiet = quieten_anomalies();

  struct Rerun {
    bool lost_a_loss = false;
  };
  while (run_.scaler.state().floor_streak == 0) {
    if (closing.buffers_at_start) closing.buffers_at_start->restore();
    clear_gradients(parameters_of(run_.optimizer));
    Window again;
    again.buffers_at_start = closing.buffers_at_start;
    const auto run_again = [&] {
      for (const Window::Kept& kept : closing.kept) {
        kept.random.restore();
        const std::optional<Loss> loss = run_.evaluate(copy_of(kept.batch));
        if (!loss) return Rerun{.lost_a_loss = true};
        run_.peers->before_backward(*loss, /*undecided=*/false);
        run_.scaler.scale(loss->mean).backward();
        run_.peers->keep_gradients(loss->count);
        run_.peers->add_to(again, loss->count, /*closes=*/false);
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

StepResult BatchLoop::close_window() {
  const Window closing = run_.window.close();
  bool applied = false;
  const OnExit tidy_up([&] {
    clear_gradients(parameters_of(run_.optimizer));
    clear_gradients(run_.model.parameters());
    run_.position.applied_steps += applied ? 1 : 0;
    ++(applied ? run_.epoch.so_far.steps_applied : run_.epoch.so_far.steps_skipped);
    if (!applied && closing.buffers_at_start) closing.buffers_at_start->restore();
  });

  StepResult step = step_on(closing);
  if (run_.options.retry_overflow && step.non_finite_elements() > 0) step = retry(closing, step);
  run_.scale.overflowed_scale = step.non_finite_elements() > 0 ? std::optional(step.scale()) : std::nullopt;
  applied = !step.stalled() && step.applied();
  if (applied) run_.advance_schedule(ScheduleBy::kAppliedStep);
  return step;
}

void BatchLoop::announce(const StepResult& step) {
  run_.reporter.step(step, run_.position.applied_steps, run_.epoch.so_far.epoch);
  step.outcome();  // throws if training has stalled
  if (run_.options.callbacks.on_step) run_.options.callbacks.on_step(step);
}

// What stops one rank has to stop them all.
void BatchLoop::complain_about(const Fates& fates, int64_t index, const std::vector<std::string>& anomalies) const {
  const auto name_of = [&](Fates::const_iterator fate) {
    return c10::str("batch ", index, fates.size() > 1 ? c10::str(" of rank ", fate - fates.begin()) : "");
  };
  const BadBatchPolicy policy = run_.options.on_bad_batch;
  if (const auto culprit = std::ranges::find_if(fates, &Fate::is_anomalous); culprit != fates.end()) {
    throw BadBatchError(c10::str("ampguard: ", name_of(culprit), " has a non-finite gradient even at scale 1: ",
                                 anomalies.at(culprit - fates.begin())));
  }
  if (const auto culprit = std::ranges::find_if(fates, &Fate::is_non_finite); culprit != fates.end()) {
    if (policy == BadBatchPolicy::kStop)
      throw BadBatchError(why_left_out(name_of(culprit), culprit->status, culprit->loss));
    if (run_.position.non_finite_streak >= run_.options.max_non_finite_losses) {
      const bool by_loss = culprit->status == BatchStatus::kNonFiniteLoss;
      throw StalledError(c10::str("ampguard: ", run_.position.non_finite_streak,
                                  by_loss ? " losses" : " losses or BatchNorm statistics",
                                  " in a row were not finite, the last in ", name_of(culprit),
                                  ". None of them was used. Look at the data, and for an overflow in "
                                  "the forward pass."));
    }
  }
  const auto mine = fates.begin() + run_.meetings.rank();
  if (mine->is_left_out() && policy != BadBatchPolicy::kSilent)
    TORCH_WARN(why_left_out(name_of(mine), mine->status, mine->loss));
}

void BatchLoop::count(const Fates& fates) {
  ++run_.position.batches_seen;
  ++run_.epoch.so_far.batches;
  bool finite = false;
  bool non_finite = false;
  for (const Fate& fate : fates) {
    if (fate.is_left_out()) ++run_.epoch.so_far.batches_left_out;
    if (fate.count > 0) (fate.is_non_finite() ? non_finite : finite) = true;
    if (fate.status != BatchStatus::kUsed) continue;
    run_.epoch.loss_sum += fate.loss * static_cast<double>(fate.count);
    run_.epoch.loss_count += fate.count;
  }
  if (finite) {
    run_.position.non_finite_streak = 0;
  } else if (non_finite) {
    ++run_.position.non_finite_streak;
  }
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
  if (run_.options.callbacks.on_batch) {
    if (fates.size() > 1 && batch != nullptr) no_rows_ = without_rows(*batch);
    run_.options.callbacks.on_batch(batch != nullptr ? *batch : no_rows_, result);
  }
  if (result.step) announce(*result.step);
  complain_about(fates, result.index, anomalies);
  return result;
}

BatchResult BatchLoop::train_batch(const Batch& batch) {
  run_.peers->begin_batch(/*has_one=*/true);
  return take_turn(&batch);
}

void BatchLoop::finish_data() {
  while (run_.peers->begin_batch(/*has_one=*/false)) take_turn(nullptr);
}

std::optional<StepResult> BatchLoop::finish_window() {
  run_.meetings.meet(Call::kFinishWindow);
  if (run_.window.batches == 0) return std::nullopt;
  StepResult step = close_window();
  announce(step);
  return step;
}

}  // namespace ampguard::internal
