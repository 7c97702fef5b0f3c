#include "ampguard/train/internal/batch_loop.h"

#include <bit>
#include <numeric>

#include "ampguard/core/internal/multi_tensor.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/optim/internal/transaction.h"
#include "ampguard/optim/schedules.h"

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

std::string why_left_out(BatchStatus status, double loss) {
  if (status == BatchStatus::kNoLoss) return "it has no loss";
  if (status == BatchStatus::kVetoed) return "it was vetoed";
  if (status == BatchStatus::kAnomalous) return "it has a non-finite gradient even at scale 1";
  if (status == BatchStatus::kNonFiniteStatistics) return "it overflows BatchNorm's running statistics";
  return c10::str("its loss is ", loss);
}

}  // namespace

BatchLoop::BatchLoop(TrainerContext& trainer, Reporter& shown_by, std::function<void()> begin_training)
    : context(trainer), reporter(shown_by), begin_training_(std::move(begin_training)) {
  buffers.mark_merged();
}

// Divides the gradients of `holders` by the scale and by `total_count`, and calls before_step if they are finite on
// every rank.
void BatchLoop::run_before_step(const Tensors& holders, double total_count) {
  const at::NoGradGuard no_grad;
  const auto in_model = names_in(context.model);
  const Tensors parameters = context.parameters();
  const SharedNames in_optimizer = context.adapter->names();
  NamedTensors gradients;
  MultiTensorApply unscaling(1 / (context.scaler.get_scale() * total_count));
  for (size_t index = 0; index < holders.size(); ++index) {
    at::Tensor& gradient = holders[index].mutable_grad();
    if (!gradient.defined()) continue;
    gradient = unscaling.product(gradient.is_sparse() ? widened(gradient).coalesce() : gradient);
    const auto name = in_model.find(identity_of(parameters[index]));
    std::string key = name != in_model.end() ? name->second : in_optimizer->at(index);
    while (gradients.contains(key)) key += '\'';
    gradients.insert(key, context.adapter->shards().without_padding(gradient, parameters[index]));
  }
  unscaling.launch();
  const ScaleInputs unscaled{.device = context.device,
                             .scale = std::make_shared<const DeviceDecision>(context.device, kernels::Decision{})};
  const bool are_finite =
      inspection_.check(holders, in_optimizer, unscaled)->read().outcome == kernels::Outcome::kApplied;
  if (context.control_plane.on_any_rank(SyncPoint::kStep, !are_finite)) return;
  const ScopeGuard guard = context.forbid_reentry("before_step");
  context.control_plane.run_on_all(SyncPoint::kCallback, [&] { context.options.callbacks.before_step(gradients); });
}

StepResult BatchLoop::step_on(const GradientAccumulator& closing, double mean_loss) {
  LossScale& scale = *context.loss_scale;
  const ScopeGuard even_on_error([&] { scale.abandon(); });
  const ScopeGuard guard = context.forbid_reentry("the optimizer's step()");
  StepResult step = sync.step(closing, [&](const Tensors& holders, const std::vector<double>& counts) {
    const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
    ScaleInputs inputs = scale.step_inputs();
    inputs.divisor = total > 0 ? total : 1;
    inputs.spikes = spikes.rule_for(mean_loss);
    inputs.already_unscaled = context.options.callbacks.before_step != nullptr;
    if (inputs.already_unscaled) run_before_step(holders, std::exchange(inputs.divisor, 1));
    buffers.prepare_merge(counts);
    const SharedDecision decision = context.adapter->step(inputs);
    scale.record(decision);
    return StepResult(decision);
  });
  if (step.non_finite_elements() == 0 && step.applied()) {
    // The merge may refuse a write that the host could not see earlier, and by now the step has been taken.
    ScopeGuard on_error([&] { context.adapter->step_failed_midway() = true; });
    buffers.merge();
    on_error.release();
  }
  scale.update();
  return step;
}

StepResult BatchLoop::retry(const GradientAccumulator& closing, const StepResult& overflow) {
  // This many retries are enough to halve the largest scale down to the smallest.
  constexpr int kMostRetries = 256;
  LossScale& scale = *context.loss_scale;
  // If no retry helps, the scale backs off only once, so that a NaN of the model's own does not take it to its floor.
  ScopeGuard one_backoff([&, state = scale.state()] { scale.load_state(state); });
  for (int retries = 0; retries < kMostRetries && scale.state().floor_streak == 0; ++retries) {
    buffers.roll_back();
    const std::optional<GradientAccumulator> again = micro_batches_.run_again(closing);
    if (!again) break;
    if (StepResult step = step_on(*again, closing.mean_loss().value_or(0)); step.non_finite_elements() == 0) {
      one_backoff.release();
      return step;
    }
  }
  return overflow;
}

StepProgress BatchLoop::progress_after(const GradientAccumulator& closing, bool applied) {
  const Clock::time_point now = Clock::now();
  const auto since = [&](std::optional<Clock::time_point> then) { return Seconds(now - then.value_or(now)).count(); };
  const std::vector<double> rates = context.rates();
  return {.number = progress.applied_steps + (applied ? 1 : 0),
          .loss = closing.mean_loss(),
          .rate = rates.at(0),
          .rates = rates,
          .seconds = since(std::exchange(window_began_, std::nullopt)),
          .elapsed_seconds = since(first_batch_began_)};
}

StepResult BatchLoop::close_window() {
  const int64_t steps_before = progress.applied_steps;
  try {
    return step_and_tidy_up();
  } catch (...) {
    if (progress.applied_steps == steps_before && !context.adapter->step_failed_midway())
      failures.on_failure(FailureKind::kException, text_of_error(std::current_exception()));
    throw;
  }
}

StepResult BatchLoop::step_and_tidy_up() {
  swa.before_step(epoch.number());
  if (!swa.sets_the_rates_of(epoch.number())) context.adapter->rates().follow_groups(context.optimizer);
  const GradientAccumulator closing = std::exchange(window, {});
  bool applied = false;
  const ScopeGuard tidy_up([&] {
    clear_gradients(context.parameters());
    clear_gradients(context.model.parameters());
    ++(applied ? epoch.so_far.steps_applied : epoch.so_far.steps_skipped);
    progress.applied_steps += applied ? 1 : 0;
    if (applied) progress.is_validated = 0;
    if (!applied) buffers.roll_back();
    buffers.end_window();
  });

  const GradScalerState scale_before = context.loss_scale->state();
  StepResult step = step_on(closing, closing.mean_loss().value_or(0));
  if (context.options.retry_overflow && step.non_finite_elements() > 0) step = retry(closing, step);
  progress.overflowed_scale = step.non_finite_elements() > 0 ? std::optional(step.scale()) : std::nullopt;
  applied = !step.stalled() && step.applied();
  step = StepResult(step, progress_after(closing, applied));
  if (!step.stalled()) {
    pending.step = step;
    pending.push_front(Action::kOnStep);
  }
  if (applied) queue_scheduler_step(ScheduleBy::kAppliedStep);
  // A loss that the scale spoiled lowers the scale only now, because the window's gradients carried the old one.
  if (closing.spoiled_by_scale > 0 && step.non_finite_elements() == 0 && step.scale() == scale_before.scale)
    context.loss_scale->back_off_from(scale_before);
  return step;
}

void BatchLoop::queue_scheduler_step(ScheduleBy unit) {
  const TrainerOptions& options = context.options;
  if (options.scheduler == nullptr || options.schedule_by != unit || swa.sets_the_rates_of(epoch.number())) return;
  pending.push_front(Action::kStepScheduler);
  scheduler_stepped_locally_ = false;
}

// If the scheduler throws, the rates are as they were and its step is still pending.
void BatchLoop::step_scheduler_if_pending() {
  if (!pending.is_next(Action::kStepScheduler)) return;
  context.control_plane.run_on_all(SyncPoint::kSchedule, [&] {
    if (scheduler_stepped_locally_) return;
    const ScopeGuard guard = context.forbid_reentry("the scheduler");
    ScopeGuard on_error([&, rates = context.rates()] {
      for (size_t group = 0; group < rates.size(); ++group)
        context.optimizer.param_groups()[group].options().set_lr(rates[group]);
    });
    // advance() skips a Schedule's own test of whether a step is due. The Trainer knows that it is, also after a load.
    auto* ours = dynamic_cast<Schedule*>(context.options.scheduler);
    ours != nullptr ? ours->advance() : context.options.scheduler->step();
    on_error.release();
    scheduler_stepped_locally_ = true;
  });
  pending.pop_if_next(Action::kStepScheduler);
}

void BatchLoop::run_pending() {
  step_scheduler_if_pending();
  if (!pending.pop_if_next(Action::kOnStep)) return;
  const std::optional<StepResult> step = std::exchange(pending.step, std::nullopt);
  context.control_plane.run_on_all(SyncPoint::kCallback, [&] {
    if (step && context.options.callbacks.on_step) context.options.callbacks.on_step(*step);
  });
}

void BatchLoop::begin_call(const char* call) {
  context.check_ready_for(call);
  TORCH_CHECK(!pending.is_next(Action::kSaveBest), "ampguard: ", call,
              "() would change the best weights before they are in save_best_to. Call fit() first.");
  begin_training_();
  swa.restore_live_weights(context.control_plane);
  run_pending();
}

// Warns after 50 windows in a row with no step, and again each time their number doubles, whatever on_bad_batch is.
void BatchLoop::track_idle_windows(const StepResult& step) {
  constexpr int64_t kPatience = 50;
  const std::string left_out = std::exchange(last_left_out_, "");
  int64_t& idle = progress.idle_windows;
  idle = !step.stalled() && step.applied() ? 0 : idle + 1;
  if (idle == 0) return;
  const bool had_gradients = step.non_finite_elements() > 0 || step.outcome() == StepOutcome::kSpike;
  why_idle_ = had_gradients      ? c10::str("The last step was ", step, ".")
              : left_out.empty() ? "The loss gives none of the optimizer's parameters a gradient."
                                 : "The last batch was left out: " + left_out + ".";
  if (idle % kPatience == 0 && std::has_single_bit(static_cast<uint64_t>(idle / kPatience))) {
    TORCH_WARN("ampguard: ", idle, " windows in a row have applied no step. ", why_idle_);
    if (idle == kPatience && !had_gradients) failures.on_failure(FailureKind::kStall, why_idle_);
  }
}

void BatchLoop::stall(const std::string& message) {
  failures.on_failure(FailureKind::kStall, message);
  throw StalledError("ampguard: " + message);
}

// Every rank looks at all ranks' results, because what stops one rank has to stop them all. Each warns only of its own.
void BatchLoop::report_bad_batches(const MicroBatchResults& results, int64_t index,
                                   const std::vector<std::string>& anomalies) {
  const auto name_of = [&](MicroBatchResults::const_iterator result) {
    return c10::str("batch ", index, results.size() > 1 ? c10::str(" of rank ", result - results.begin()) : "");
  };
  const auto message_for = [&](MicroBatchResults::const_iterator result) {
    return c10::str("ampguard: ", name_of(result), " was left out: ", why_left_out(result->status, result->loss));
  };
  const BadBatchPolicy policy = context.options.on_bad_batch;
  if (const auto bad = std::ranges::find_if(results, &MicroBatchResult::is_anomalous); bad != results.end()) {
    throw BadBatchError(c10::str("ampguard: ", name_of(bad),
                                 " has a non-finite gradient even at scale 1: ", anomalies.at(bad - results.begin())));
  }
  if (const auto bad = std::ranges::find_if(results, &MicroBatchResult::is_non_finite); bad != results.end()) {
    if (policy == BadBatchPolicy::kStop) throw BadBatchError(message_for(bad));
    if (progress.non_finite_streak >= context.options.max_non_finite_losses) {
      const bool by_loss = bad->status == BatchStatus::kNonFiniteLoss;
      stall(c10::str(progress.non_finite_streak, by_loss ? " losses" : " losses or BatchNorm statistics",
                     " in a row were not finite, the last in ", name_of(bad),
                     ". None of them was used. Look at the data, and for an overflow in "
                     "the forward pass."));
    }
  }
  const auto mine = results.begin() + context.control_plane.rank();
  if (mine->is_left_out() && policy != BadBatchPolicy::kSilent) {
    TORCH_WARN(message_for(mine));
  }
}

void BatchLoop::count(const MicroBatchResults& results) {
  bool finite = false;
  bool non_finite = false;
  for (const MicroBatchResult& result : results) {
    if (result.is_left_out()) {
      ++epoch.so_far.batches_left_out;
      last_left_out_ = why_left_out(result.status, result.loss);
    }
    if (result.spoiled_by_scale) ++window.spoiled_by_scale;
    if (result.count > 0 && !result.spoiled_by_scale) (result.is_non_finite() ? non_finite : finite) = true;
    if (result.status != BatchStatus::kUsed) continue;
    const double in_epoch = result.is_bare && epoch.bare_counts_once != 0 ? 1 : result.weight;
    epoch.loss_sum += result.loss * in_epoch;
    epoch.loss_count += in_epoch;
    window.loss_sum += result.loss * result.weight;
    window.loss_count += result.weight;
  }
  if (progress.batches_seen == 0) {
    std::vector<double> start = context.rates();
    for (const MicroBatchResult& result : results) start.push_back(result.loss);
    progress.fingerprint = static_cast<int64_t>(crc64(0, start.data(), start.size() * sizeof(double)) >> 1);
  }
  ++epoch.so_far.batches;
  ++progress.batches_seen;
  if (finite) {
    progress.non_finite_streak = 0;
  } else if (non_finite) {
    ++progress.non_finite_streak;
  }
}

void BatchLoop::after_step(const StepResult& step) {
  const std::optional<FailureKind> failure = failures.after_step(step);
  reporter.step(step, epoch.number(), failure);
  // A recorded failure has had its warning, and a stall is about to throw.
  if (failure && failure != FailureKind::kStall && !context.failure_folder && context.control_plane.rank() == 0 &&
      context.options.on_bad_batch != BadBatchPolicy::kSilent) {
    TORCH_WARN("ampguard: step ", progress.applied_steps + 1, " was ", step);
  }
  track_idle_windows(step);
  step_scheduler_if_pending();
}

MicroBatchRunner::Outcome BatchLoop::run_micro_batch(const Batch* batch, bool ranks_share_a_seed) {
  if (window.batches == 0) failures.begin_window();
  const int64_t kept_before = failures.keeper().batches_seen();
  try {
    return micro_batches_.run(batch, window, ranks_share_a_seed);
  } catch (...) {
    failures.on_failure(FailureKind::kException, text_of_error(std::current_exception()));
    if (failures.keeper().place_of(kept_before + 1)) failures.keeper().drop_latest();
    throw;
  }
}

void BatchLoop::note_failed_batch(const MicroBatchResults& results) {
  const auto has_failed = [](const MicroBatchResult& each) { return each.is_non_finite() || each.is_anomalous(); };
  auto bad =
      std::ranges::find_if(results, [&](const auto& each) { return has_failed(each) && !each.spoiled_by_scale; });
  if (bad == results.end()) bad = std::ranges::find_if(results, has_failed);
  if (bad == results.end()) return;
  const std::string message =
      c10::str("batch ", progress.batches_seen, results.size() > 1 ? c10::str(" of rank ", bad - results.begin()) : "",
               " was left out: ", why_left_out(bad->status, bad->loss));
  if (bad->spoiled_by_scale) {
    failures.on_loss_with_a_scale(results[context.control_plane.rank()].spoiled_by_scale, message);
  } else if (bad->is_anomalous()) {
    failures.on_failure(FailureKind::kNonFiniteGradient, message);
  } else {
    const bool by_loss = bad->status == BatchStatus::kNonFiniteLoss;
    failures.on_failure(by_loss ? FailureKind::kNonFiniteLoss : FailureKind::kNonFiniteStatistics, message);
  }
}

std::optional<BatchResult> BatchLoop::iterate(const Batch* batch, const std::function<void()>& on_counted) {
  const RankConsistency::Iteration iteration =
      consistency.begin_iteration(batch != nullptr, buffers.were_counters_written());
  if (!iteration.any_has_a_batch) return std::nullopt;
  if (iteration.any_has_written_counters) buffers.follow_resets();
  if (!window_began_) window_began_ = Clock::now();
  if (!first_batch_began_) first_batch_began_ = window_began_;
  const auto [results, anomaly] = run_micro_batch(batch, iteration.ranks_share_a_seed);
  std::vector<std::string> anomalies;
  if (std::ranges::any_of(results, &MicroBatchResult::is_anomalous))
    anomalies = context.control_plane.all_gather_text(anomaly);
  const MicroBatchResult& mine = results[context.control_plane.rank()];
  BatchResult result{.index = progress.batches_seen,
                     .status = mine.status,
                     .loss = mine.count > 0 ? std::optional(mine.loss) : std::nullopt,
                     .count = mine.count};
  note_failed_batch(results);
  count(results);
  if (on_counted) on_counted();
  if (++window.batches >= context.options.accumulate) result.step = close_window();
  buffers.end_batch();
  reporter.batch(result, epoch.so_far);
  if (result.step) after_step(*result.step);

  context.control_plane.run_on_all(SyncPoint::kCallback, [&] {
    if (!context.options.callbacks.on_batch) return;
    if (context.control_plane.size() > 1 && batch != nullptr) no_rows_ = without_rows(*batch);
    context.options.callbacks.on_batch(batch != nullptr ? *batch : no_rows_, result);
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
  if (context.control_plane.on_any_rank(SyncPoint::kFinishWindow, buffers.were_counters_written()))
    buffers.follow_resets();
  if (window.batches == 0) return std::nullopt;
  StepResult step = close_window();
  after_step(step);
  step.throw_if_stalled();
  run_pending();
  return step;
}

}  // namespace ampguard::internal
