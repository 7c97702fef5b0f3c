#include "ampguard/train/internal/epoch_loop.h"

#include "ampguard/core/internal/modules.h"
#include "kernels/ieee.h"

namespace ampguard::internal {
namespace {

// A fit() with no limit on epochs gives up after this many windows in a row with no step. The second limit is for data
// that has no end.
constexpr int64_t kMaxIdleWindowsAtEpochEnd = 50;
constexpr int64_t kMaxIdleWindowsInEpoch = 10000;

bool has_passed_a_multiple(int64_t every, int64_t then, int64_t now) { return every > 0 && now / every > then / every; }

size_t hash_of(const FitOptions& options) {
  const auto words = [](const auto&... values) { return ((c10::str(values) + " ") + ...); };
  const MonitorOptions& monitor = options.monitor;
  return std::hash<std::string>()(words(
      options.epochs.value_or(0), options.max_steps.value_or(0), options.validation.has_value(), options.validate_every,
      static_cast<int>(options.validate_with.weights), monitor.metric, monitor.higher_is_better,
      monitor.min_improvement, monitor.patience.value_or(0), options.save_best_to.empty(), options.save_to.empty(),
      options.save_every, options.resume, options.keep_last, c10::Join(",", options.stop_on_signals)));
}

}  // namespace

EpochLoop::EpochLoop(BatchLoop& loop, FitState& state, TrainerFiles& files, const Batches& batches,
                     const FitOptions& options)
    : loop_(loop), state_(state), files_(files), batches_(batches), options_(options) {
  context_.check_ready_for("fit");
  TORCH_CHECK(!context_.is_fitting, "ampguard: fit() from inside fit()");
  const size_t hash = hash_of(options);
  const std::exception_ptr error = error_of([&] {
    check_options();
    if (!options.stop_on_signals.empty()) signals_.emplace(options.stop_on_signals, state.stop_requested);
  });
  if (std::ranges::count(context_.control_plane.exchange(SyncPoint::kFit, hash, error), hash) !=
      context_.control_plane.size())
    throw RankError(
        "ampguard: fit() needs the same epochs on every rank, validation on all or none, and otherwise the same "
        "options");
  if (options.resume && files.is_new(options.save_to)) {
    for (const std::string& change : files.load(options.save_to, {}).changed)
      TORCH_WARN("ampguard: in the resumed run, ", change);
  }
  if (options.validate_with.weights == Weights::kEma) context_.adapter->check_has_ema();
  // A callback may give the plateau its metric, and so may the program after a fit() of one epoch.
  const Callbacks& callbacks = context_.options.callbacks;
  if (!callbacks.on_epoch && !callbacks.on_step && !callbacks.on_batch && epochs_.value_or(0) > loop.epoch.number() + 1)
    check_plateau();
  for (BestSoFar* best : {&state.best, &state.patience}) best->set_options(options.monitor);
  refuse_to_do_nothing();
  files.check(options, state.best);
  // The last job may have been killed after it wrote `save_to` but before it kept that.
  files.keep(options);
}

void EpochLoop::check_options() const {
  if (epochs_) check_at_least("epochs", *epochs_, 1);
  if (options_.max_steps) check_at_least("max_steps", *options_.max_steps, 1);
  check_at_least("validate_every", options_.validate_every, 0);
  check_at_least("save_every", options_.save_every, 0);
  check_at_least("keep_last", options_.keep_last, 0);
  if (const auto& swa = context_.options.swa; swa && epochs_)
    AMPGUARD_CHECK_OPTION(swa->start_epoch < *epochs_, "swa.start_epoch", swa->start_epoch,
                          c10::str("below epochs (", *epochs_, ")"));
  const ValidationOptions& how = options_.validate_with;
  const bool is_an_average = how.weights == Weights::kEma || how.weights == Weights::kSwa;
  TORCH_CHECK_VALUE(options_.validation || (options_.validate_every == 0 && !options_.monitor.patience &&
                                            options_.save_best_to.empty() && !how.function && !is_an_average),
                    "ampguard: validate_every, validate_with, patience and save_best_to need batches in `validation`");
  TORCH_CHECK_VALUE(!options_.save_to.empty() || options_.save_every == 0, "ampguard: save_every needs save_to");
  TORCH_CHECK_VALUE(!options_.save_to.empty() || !options_.resume, "ampguard: resume needs save_to");
  TORCH_CHECK_VALUE(!options_.save_to.empty() || options_.keep_last == 0, "ampguard: keep_last needs save_to");
  const ReduceOnPlateau* plateau = context_.plateau();
  TORCH_CHECK_VALUE(plateau == nullptr || !options_.validation ||
                        plateau->options().higher_is_better == options_.monitor.higher_is_better,
                    "ampguard: the scheduler and the monitor disagree on higher_is_better");
  TORCH_CHECK_VALUE(how.weights != Weights::kSwa || context_.options.swa,
                    "ampguard: there are no SWA weights without the option swa");
  const auto is_batch_norm = [](torch::nn::Module* module) { return batch_norm_options(*module) != nullptr; };
  TORCH_CHECK_VALUE(weights_to_validate(INT64_MAX) != Weights::kSwa || options_.validate_every == 0 ||
                        how.refresh_batch_norm_on || std::ranges::none_of(all_modules(context_.model), is_batch_norm),
                    "ampguard: to validate SWA weights inside an epoch, BatchNorm needs batches of its own in "
                    "refresh_batch_norm_on. To validate the live ones, set validate_with.weights to kLive.");
}

void EpochLoop::check_plateau() const {
  TORCH_CHECK_VALUE(
      context_.plateau() == nullptr || options_.validation || context_.plateau()->results_seen() > 0,
      "ampguard: the ReduceOnPlateau gets no metric, so it would never lower a rate. Give fit() batches in "
      "`validation`, or call its step() in each epoch. To step it less often, put it in also_saved instead.");
}

bool EpochLoop::is_at_a_limit_of_steps() const {
  return state_.patience.is_out_of_patience() || (options_.max_steps && progress_.applied_steps >= *options_.max_steps);
}

// Overflows are not counted here, because the scaler throws for them once the scale is at its floor.
void EpochLoop::check_progress(int64_t most_idle_windows) const {
  if (epochs_ || has_stopped_ || progress_.idle_windows < most_idle_windows || progress_.overflowed_scale) return;
  loop_.stall(c10::str("max_steps cannot be reached: ", progress_.idle_windows,
                       " windows in a row have applied no step. ", loop_.why_idle()));
}

bool EpochLoop::is_past_a_limit() const {
  return loop_.epoch.number() > epochs_.value_or(INT64_MAX) ||
         progress_.applied_steps > options_.max_steps.value_or(INT64_MAX);
}

// A job that is started again after it has ended finds itself exactly at its limit, and that is no mistake.
void EpochLoop::refuse_to_do_nothing() const {
  const int64_t epochs = loop_.epoch.number();
  TORCH_CHECK_VALUE(options_.resume || (has_epochs_left() && !is_at_a_limit_of_steps()) ||
                        !(progress_.has_reached_a_limit || is_past_a_limit()),
                    "ampguard: fit() has nothing to do. The run has had ", epochs, " epochs and ",
                    progress_.applied_steps, " steps",
                    state_.patience.is_out_of_patience() ? ", and is out of patience" : "",
                    ". The limits count all of the run, so raise `epochs`, `max_steps` or `patience` to go on.");
}

bool EpochLoop::train_epoch() {
  using Demand = DataCursor::Demand;
  DataCursor& data = state_.data;
  const auto count_batch = [&] {
    data.count_batch();
    is_saved_ = false;
  };
  // Reading one batch ahead shows whether the last step also ended its epoch.
  const auto demand = [&] {
    return has_stopped_ ? Demand::kNone : is_at_a_limit_of_steps() ? Demand::kPeek : Demand::kNextBatch;
  };
  Demand demanded = demand();
  const auto after_batch = [&] {
    run_pending();
    check_progress(kMaxIdleWindowsInEpoch);
    demanded = demand();
  };
  const auto take = [&](const Batch& batch) {
    loop_.train_batch(batch, count_batch);
    after_batch();
  };
  const DataCursor::PassEnd end = data.iterate(batches_, loop_.epoch.number(),
                                               {.demand = [&] { return demanded; },
                                                .take = take,
                                                .stop_requested = state_.stop_requested,
                                                .ranks_share_a_seed = loop_.consistency.ranks_share_a_seed()});
  has_stopped_ = has_stopped_ || end == DataCursor::PassEnd::kStopped;
  while (!has_stopped_ && demanded == Demand::kNextBatch && loop_.train_without_batch(count_batch)) after_batch();
  if (has_stopped_) return false;
  TORCH_CHECK_VALUE(data.next_index() > 0, "ampguard: there are no batches for epoch ", loop_.epoch.number());
  return demanded == Demand::kNextBatch ||
         (!context_.control_plane.on_any_rank(SyncPoint::kData, end != DataCursor::PassEnd::kExhausted) &&
          loop_.window.batches == 0);
}

// Validation comes first, because a scheduler of the user's may read its results. But an average has to be updated
// before it is validated.
void EpochLoop::queue_end_of_epoch() {
  loop_.finish_window();
  loop_.consistency.compare_weights();
  std::deque<Action>& queue = pending_.queue;
  const bool validates_the_average = weights_to_validate(loop_.epoch.number()) == Weights::kSwa;
  if (!validates_the_average) queue.push_back(Action::kValidateEpoch);
  queue.insert(queue.end(), {Action::kScheduleEpoch, Action::kAverage});
  if (validates_the_average) queue.push_back(Action::kValidateEpoch);
  queue.push_back(Action::kEndEpoch);
}

void EpochLoop::run_pending() try {
  for (;;) {
    loop_.run_pending();
    const bool is_reporting = pending_.is_next(Action::kSaveBest) || pending_.is_next(Action::kOnValidation);
    if (!is_reporting &&
        has_passed_a_multiple(options_.validate_every, progress_.validated_at, progress_.applied_steps)) {
      validate(/*is_regular=*/true);
    } else if (!pending_.queue.empty()) {
      run_action(pending_.queue.front());
    } else if (has_passed_a_multiple(options_.save_every, steps_at_save_, progress_.applied_steps)) {
      save();
    } else {
      break;
    }
  }
  has_stopped_ = context_.control_plane.on_any_rank(SyncPoint::kCallback, state_.stop_requested);
} catch (const Stopped&) {
  has_stopped_ = true;
}

// The action leaves the queue before it runs, so that a checkpoint does not hold the action that wrote it. If it fails,
// it goes back into the queue, unless it has already called a callback.
void EpochLoop::run_action(Action action) {
  const bool had_a_step = loop_.epoch.so_far.steps_applied > 0;
  pending_.pop_if_next(action);
  ScopeGuard on_error([&] { pending_.push_front(action); });
  is_saved_ = false;
  if (action == Action::kValidateEpoch && options_.validation && options_.validate_every == 0)
    validate(/*is_regular=*/true);
  if (action == Action::kScheduleEpoch && had_a_step) loop_.queue_scheduler_step(ScheduleBy::kEpoch);
  if (action == Action::kAverage && had_a_step) {
    loop_.swa.end_epoch(loop_.epoch.number());
    if (weights_to_validate(loop_.epoch.number()) == Weights::kSwa) progress_.is_validated = 0;
  }
  if (action == Action::kSaveBest) save_best();
  if (action == Action::kSave && options_.save_every == 0) save();
  on_error.release();
  if (action == Action::kEndEpoch) end_epoch();
  if (action != Action::kOnValidation) return;
  const int64_t steps = progress_.applied_steps;
  context_.control_plane.run_on_all(SyncPoint::kCallback,
                                    [&, result = std::exchange(pending_.validation, std::nullopt)] {
                                      if (result && context_.options.callbacks.on_validation)
                                        context_.options.callbacks.on_validation(*result);
                                    });
  // A step that the callback has taken must not make the next validation due at once, and so on for ever.
  if (progress_.validated_at == steps) progress_.validated_at = progress_.applied_steps;
}

Weights EpochLoop::weights_to_validate(int64_t epoch) const {
  const Weights given = options_.validate_with.weights;
  if (given != Weights::kFinal) return given;
  return loop_.swa.covers(epoch) ? Weights::kSwa : Weights::kLive;
}

void EpochLoop::validate(bool is_regular) {
  if (!options_.validation) return;
  ValidationOptions how = options_.validate_with;
  how.weights = weights_to_validate(loop_.epoch.number());
  const int64_t terms = how.weights == Weights::kSwa ? loop_.swa.average().count() : 0;
  if (terms > 0 && !how.refresh_batch_norm_on) how.refresh_batch_norm_on = state_.data.whole_epoch(batches_);
  ValidationResult result = evaluator_.validate(*options_.validation, how, &state_.stop_requested);
  const MonitorOptions& monitor = options_.monitor;
  ReduceOnPlateau* plateau = context_.plateau();
  const bool is_monitored = plateau != nullptr || monitor.patience || !options_.save_best_to.empty() ||
                            monitor.metric != MonitorOptions().metric || result.metrics.contains(monitor.metric);
  // The SWA average changes only at an epoch's end, so the same score again is no lack of progress.
  if (is_monitored && is_regular && (terms == 0 || terms != progress_.validated_average)) {
    const double value = state_.patience.comparable_value(result);
    if (plateau != nullptr && !loop_.swa.sets_the_rates_of(loop_.epoch.number())) {
      if (is_finite(value) && state_.patience.is_more_complete(result)) plateau->forget_best();
      plateau->step(value);
    }
    state_.patience.note(result);
  }
  result.is_best = is_monitored && state_.best.note(result);
  if (is_regular) {
    loop_.epoch.so_far.validation = result;
    progress_.validated_at = progress_.applied_steps;
    progress_.validated_average = terms;
  } else if (!results_.empty()) {
    results_.back().validation = result;
  }
  progress_.is_validated = 1;
  is_saved_ = false;
  pending_.validation = result;
  pending_.push_front(Action::kOnValidation);
  if (result.is_best && !options_.save_best_to.empty()) pending_.push_front(Action::kSaveBest);
  loop_.reporter.validation(result);
}

void EpochLoop::save_best() {
  const std::optional<ValidationResult>& best = state_.best.best();
  if (options_.save_best_to.empty() || !best || files_.best_file_is_better_than(*best)) return;
  // With no checkpoint to resume from, a job that is started again would be refused for its own best file.
  if (!options_.save_to.empty() && !files_.exists(options_.save_to)) {
    pending_.push_front(Action::kSaveBest);
    const ScopeGuard again([&] { pending_.pop_if_next(Action::kSaveBest); });
    files_.save_latest(options_);
  }
  // With Weights::kFinal the file's model is the SWA average, because that was scored and fit() would leave it.
  const ValidationOptions& how = options_.validate_with;
  if (how.weights != Weights::kFinal || loop_.swa.average().count() == 0) return files_.save(options_.save_best_to);
  const ScopeGuard go_on([&] { loop_.swa.restore_live_weights(context_.control_plane); });
  put_average_into_model(how.refresh_batch_norm_on.value_or(state_.data.whole_epoch(batches_)));
  files_.save(options_.save_best_to);
}

void EpochLoop::put_average_into_model(const Batches& for_statistics) {
  const ScopeGuard guard = context_.forbid_reentry("the refresh of BatchNorm");
  loop_.swa.put_into_model();
  evaluator_.refresh_statistics(for_statistics);
}

void EpochLoop::end_epoch() {
  const EpochResult result =
      results_.emplace_back(std::exchange(loop_.epoch, EpochProgress(loop_.epoch.number() + 1)).result());
  state_.data.end_epoch();
  pending_.push_front(Action::kSave);
  loop_.reporter.end_epoch(result);
  context_.control_plane.run_on_all(SyncPoint::kCallback, [&] {
    if (context_.options.callbacks.on_epoch) context_.options.callbacks.on_epoch(result);
  });
}

void EpochLoop::save() {
  if (!options_.save_to.empty() && !is_saved_) files_.save_latest(options_);
  is_saved_ = true;
  steps_at_save_ = progress_.applied_steps;
}

void EpochLoop::finish() {
  if (!has_stopped_ && !results_.empty() &&
      std::ranges::all_of(results_, [](const EpochResult& each) { return each.steps_applied == 0; }))
    loop_.stall("fit() has applied no step. " + loop_.why_idle());
  try {
    if (!has_stopped_ && progress_.is_validated == 0) validate(/*is_regular=*/false);
    if (!has_stopped_ && !pending_.queue.empty()) run_pending();
  } catch (const Stopped&) {
    has_stopped_ = true;
  }
  // A second signal repeats the first, so it must neither cut the save short nor stop the next fit().
  if (has_stopped_ && signals_) signals_->mute();
  // A stop that comes later than this is for the next fit().
  state_.stop_requested = false;
  state_.was_stopped = has_stopped_;
  save();
  if (signals_) {
    // The program has to learn of a signal during that save, and its own handlers serve for what follows.
    signals_.reset();
    state_.was_stopped = context_.control_plane.on_any_rank(SyncPoint::kSave, has_stopped_ || state_.stop_requested);
  }
  if (loop_.swa.average().count() > 0) put_average_into_model(state_.data.whole_epoch(batches_));
  if (has_stopped_) return;
  progress_.has_reached_a_limit = true;
  TORCH_CHECK_VALUE(options_.save_best_to.empty() || state_.best.best(), "ampguard: no validation gave a finite '",
                    options_.monitor.metric, "', so nothing was written to save_best_to");
}

std::vector<EpochResult> EpochLoop::fit() {
  context_.is_fitting = true;
  const ScopeGuard done([&] { context_.is_fitting = false; });
  // If the run is past this fit()'s limits, its place in the data belongs to the source of a later fit().
  const ScopeGuard following = is_past_a_limit() ? ScopeGuard(nullptr) : state_.data.follow(batches_);
  progress_.has_reached_a_limit = false;
  loop_.check_next_loss();
  steps_at_save_ = progress_.applied_steps;
  // The file for the best weights is missing, so the next validation has to count as the best and write it.
  if (!options_.save_best_to.empty() && !files_.exists(options_.save_best_to) && state_.best.best() &&
      !pending_.is_next(Action::kSaveBest)) {
    state_.best = BestSoFar(options_.monitor);
    progress_.is_validated = 0;
  }
  loop_.swa.restore_live_weights(context_.control_plane);
  run_pending();
  while (has_epochs_left() && !has_stopped_ && (!is_at_a_limit_of_steps() || state_.data.next_index() > 0)) {
    const int64_t number = loop_.epoch.number();
    if (!results_.empty()) check_plateau();
    loop_.swa.before_step(number);
    // Batches that came through train_batch() alone are no part of this data's epoch.
    if (!state_.data.has_begun()) loop_.epoch = EpochProgress(number);
    loop_.reporter.begin_epoch(epochs_, options_.max_steps, batches_.size());
    bool data_is_over = false;
    context_.control_plane.run_on_all(SyncPoint::kData, [&] { data_is_over = train_epoch(); });
    if (data_is_over) {
      queue_end_of_epoch();
      run_pending();
    }
    if (loop_.epoch.number() == number) {
      results_.emplace_back(loop_.epoch.result()).complete = false;
      loop_.reporter.end_epoch(results_.back());
      break;
    }
    if (results_.back().steps_applied == 0) check_progress(kMaxIdleWindowsAtEpochEnd);
  }
  finish();
  return results_;
}

}  // namespace ampguard::internal
