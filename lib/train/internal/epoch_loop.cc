#include "ampguard/train/internal/epoch_loop.h"

#include "ampguard/base/internal/modules.h"
#include "ampguard/state/internal/file.h"
#include "kernels/ieee.h"

namespace ampguard::internal {
namespace {

// The only way out of a data source. Reading one batch ahead shows whether the last step also ended its epoch.
// NOLINTNEXTLINE(bugprone-std-exception-baseclass): so that no handler in the source takes it for an error
struct ThereIsMore {};

bool has_passed_a_multiple(int64_t every, int64_t then, int64_t now) { return every > 0 && now / every > then / every; }

}  // namespace

EpochLoop::EpochLoop(Run& run, BatchLoop& loop, const Batches& batches, const FitOptions& options)
    : run_(run),
      loop_(loop),
      batches_(batches),
      options_(options),
      epochs_(options.max_steps && options.epochs == 1 ? std::nullopt : std::optional(options.epochs)),
      plateau_(run.options.plateau != nullptr ? run.options.plateau
                                              : dynamic_cast<ReduceOnPlateau*>(run.options.scheduler)) {
  run.check_ready_for("fit");
  TORCH_CHECK(!run.fitting, "ampguard: fit() from inside fit()");
  const std::exception_ptr error = error_of([&] { check_options(); });
  const ValidationOptions& how = options.validate_with;
  const size_t plan = std::hash<std::string>()(
      c10::Join(" ", std::vector{c10::str(options.epochs), c10::str(options.max_steps.value_or(0)),
                                 c10::str(options.validation.has_value()), c10::str(options.validate_every),
                                 c10::str(static_cast<int>(how.weights)), c10::str(options.monitor.metric),
                                 c10::str(options.monitor.higher_is_better), c10::str(options.monitor.min_improvement),
                                 c10::str(options.monitor.patience.value_or(0)), c10::str(options.save_best_to.empty()),
                                 c10::str(options.save_to.empty()), c10::str(options.save_every)}));
  if (std::ranges::count(run.meetings.meet(Call::kFit, plan, error), plan) != run.meetings.size()) {
    throw RankError(
        "ampguard: fit() needs the same epochs on every rank, validation on all or none, and otherwise the same "
        "options");
  }
}

void EpochLoop::check_options() {
  check_at_least("epochs", options_.epochs, 1);
  if (options_.max_steps) check_at_least("max_steps", *options_.max_steps, 1);
  check_at_least("validate_every", options_.validate_every, 0);
  check_at_least("save_every", options_.save_every, 0);
  if (const auto& swa = run_.options.swa; swa && epochs_) {
    AMPGUARD_CHECK_OPTION(swa->start_epoch < *epochs_, "swa.start_epoch", swa->start_epoch,
                          c10::str("below epochs (", *epochs_, ")"));
  }
  const ValidationOptions& how = options_.validate_with;
  const bool is_an_average = how.weights == Weights::kEma || how.weights == Weights::kSwa;
  TORCH_CHECK_VALUE(options_.validation || (options_.validate_every == 0 && !options_.monitor.patience &&
                                            options_.save_best_to.empty() && !how.function && !is_an_average),
                    "ampguard: validate_every, validate_with, patience and save_best_to need batches in `validation`");
  TORCH_CHECK_VALUE(options_.save_every == 0 || !options_.save_to.empty(), "ampguard: save_every needs save_to");
  TORCH_CHECK_VALUE(
      options_.save_to.empty() || options_.save_to.lexically_normal() != options_.save_best_to.lexically_normal(),
      "ampguard: save_to and save_best_to are the same file");
  for (const std::filesystem::path& path : {options_.save_to, options_.save_best_to}) {
    TORCH_CHECK_VALUE(
        run_.meetings.rank() > 0 || !path.has_parent_path() || std::filesystem::is_directory(path.parent_path()),
        "ampguard: there is no folder for ", path.string());
  }
  TORCH_CHECK_VALUE(plateau_ == nullptr || !options_.validation ||
                        plateau_->options().higher_is_better == options_.monitor.higher_is_better,
                    "ampguard: the scheduler and the monitor disagree on higher_is_better");
  if (how.weights == Weights::kEma) run_.stepper->own_ema();
  TORCH_CHECK_VALUE(how.weights != Weights::kSwa || run_.options.swa,
                    "ampguard: there are no SWA weights without the option swa");
  const auto is_batch_norm = [](torch::nn::Module* module) { return batch_norm_options(*module) != nullptr; };
  TORCH_CHECK_VALUE(weights_to_validate(INT64_MAX) != Weights::kSwa || options_.validate_every == 0 ||
                        how.refresh_batch_norm_on || std::ranges::none_of(all_modules(run_.model), is_batch_norm),
                    "ampguard: to validate SWA weights inside an epoch, BatchNorm needs batches of its own in "
                    "refresh_batch_norm_on. To validate the live ones, set validate_with.weights to kLive.");
  run_.best.set_options(options_.monitor);
}

// `found` batches with `rows` in all were passed over on this rank, in place of those that the epoch has had.
void EpochLoop::check_same_batches(int64_t found, int64_t rows) {
  struct PassedOver {
    int64_t batches;
    int64_t rows;
  };
  PassedOver all = {};
  // One rank's data may have ended before the run was broken off.
  for (const PassedOver& each : run_.meetings.meet(Call::kFit, PassedOver{found, rows})) {
    all = {.batches = std::max(all.batches, each.batches), .rows = all.rows + each.rows};
  }
  const Epoch& epoch = run_.epoch;
  const EpochResult& had = epoch.so_far;
  TORCH_CHECK_VALUE(all.batches >= had.batches, "ampguard: epoch ", had.epoch, " has already had ", had.batches,
                    " batches, and the data has fewer");
  TORCH_CHECK_VALUE(all.rows == 0 || epoch.batch_rows == 0 || all.rows == epoch.batch_rows * had.batches,
                    "ampguard: epoch ", had.epoch, " has already had ", had.batches, " batches of ", epoch.batch_rows,
                    " rows, but as many of these hold ", all.rows, " rows. Finish the epoch at the old batch size.");
}

// An epoch that was broken off draws the same numbers again, and goes on after the batches that it has had.
bool EpochLoop::go_through() {
  const Batches& batches = batches_;
  Epoch& epoch = run_.epoch;
  const at::Device device = run_.device;
  const int64_t already_had = epoch.so_far.batches;
  TORCH_CHECK_VALUE(already_had == 0 || epoch.order == 0 || batches.order() == 0 || epoch.order == batches.order(),
                    "ampguard: epoch ", epoch.so_far.epoch,
                    " began with other rows, another batch size or another seed. Finish the epoch as it began.");
  epoch.order = batches.order();
  const RandomSnapshot random_now(device);
  const RandomSnapshot at_start = epoch.random_at_start.value_or(random_now);
  epoch.random_at_start = at_start;
  const bool seeks = static_cast<bool>(batches.seek());
  int64_t turn = seeks ? already_had : 0;
  int64_t rows_passed_over = 0;
  bool has_checked = false;
  const auto check_once = [&] {
    if (!std::exchange(has_checked, true))
      check_same_batches(seeks ? batches.size().value_or(0) : turn, rows_passed_over);
  };

  std::optional<RandomSnapshot> source_began_at;
  const auto hand_to_source = [&] {
    if (turn == 0) at_start.restore();
    if (turn > 0 && turn <= already_had && !epoch.source_draws.replay(turn) && turn == already_had)
      random_now.restore();
    if (turn > 0 && turn >= already_had) source_began_at.emplace(device);
  };
  const auto take_from_source = [&] {
    if (const auto before = std::exchange(source_began_at, std::nullopt)) epoch.source_draws.note(turn, *before, seeks);
  };
  bool has_more = false;
  const auto visit = [&](const Batch& batch) {
    take_from_source();
    if (turn >= already_had) {
      check_once();
      has_more = is_ending_;
      if (has_more) throw ThereIsMore();
      loop_.train_batch(batch);
      after_batch();
    } else {
      rows_passed_over += rows_of(batch);
    }
    ++turn;
    hand_to_source();
  };
  try {
    const OnExit also_on_error([&] {
      take_from_source();
      if (turn < already_had) random_now.restore();
    });
    hand_to_source();
    seeks ? batches.seek()(epoch.so_far.epoch, already_had, visit) : batches.for_each(visit);
  } catch (...) {
    // A batch that the run does not need yet may fail to load. It fails again when the run goes on.
    if (!is_ending_) throw;
    has_more = true;
  }
  check_once();
  if (!is_ending_) {
    loop_.finish_data([&] {
      after_batch();
      return !is_ending_;
    });
  }
  TORCH_CHECK_VALUE(epoch.so_far.batches > 0, "ampguard: there are no batches for epoch ", epoch.so_far.epoch);
  return !is_ending_ || (!run_.meetings.on_any_rank(Call::kData, has_more) && run_.window.batches == 0);
}

Weights EpochLoop::weights_to_validate(int64_t epoch) const {
  const Weights given = options_.validate_with.weights;
  if (given != Weights::kFinal) return given;
  return run_.averages.covers(epoch) ? Weights::kSwa : Weights::kLive;
}

void EpochLoop::validate() {
  ValidationOptions how = options_.validate_with;
  how.weights = weights_to_validate(run_.epoch.so_far.epoch);
  const bool on_the_average = how.weights == Weights::kSwa && run_.averages.average().count() > 0;
  if (on_the_average && !how.refresh_batch_norm_on) {
    how.refresh_batch_norm_on = Batches([this](const Batches::Visitor& visit) { batches_.for_each(visit); });
  }
  ValidationResult result = run_.validate(*options_.validation, how);
  const MonitorOptions& monitor = options_.monitor;
  if (plateau_ != nullptr || monitor.patience || !options_.save_best_to.empty() ||
      monitor.metric != MonitorOptions().metric || result.metrics.contains(monitor.metric)) {
    const double value = run_.best.comparable_value(result);
    if (plateau_ != nullptr && run_.follows_the_schedule()) {
      if (is_finite(value) && run_.best.is_more_complete(result)) plateau_->forget_best();
      plateau_->step(value);
    }
    result.is_best = run_.best.note(result);
  }
  run_.epoch.so_far.validation = result;
  run_.epoch.untold_validation = 1;
  run_.position.validated_at = run_.position.applied_steps;
  run_.best_is_unsaved = result.is_best;
  run_.reporter.validation(result);
}

// What an exception or a save comes before is done when the run goes on.
void EpochLoop::finish_validation() {
  if (run_.best_is_unsaved && !options_.save_best_to.empty()) save_file(options_.save_best_to, run_.meetings, run_);
  run_.best_is_unsaved = false;
  if (std::exchange(run_.epoch.untold_validation, 0) == 0 || !run_.epoch.so_far.validation) return;
  run_.meetings.together(Call::kCallback, [&, result = *run_.epoch.so_far.validation] {
    if (run_.options.callbacks.on_validation) run_.options.callbacks.on_validation(result);
  });
}

EpochLoop::Place EpochLoop::place() const {
  return {.applied_steps = run_.position.applied_steps,
          .batches = run_.position.batches_seen,
          .epoch = run_.epoch.so_far.epoch,
          .validated_at = run_.position.validated_at};
}

void EpochLoop::save() {
  if (options_.save_to.empty() || place() == saved_at_) return;
  save_file(options_.save_to, run_.meetings, run_);
  saved_at_ = place();
  steps_at_save_ = run_.position.applied_steps;
}

void EpochLoop::after_batch() {
  const Position& position = run_.position;
  if (has_passed_a_multiple(options_.validate_every, position.validated_at, position.applied_steps)) validate();
  finish_validation();
  if (has_passed_a_multiple(options_.save_every, steps_at_save_, position.applied_steps)) save();
  is_ending_ = run_.meetings.on_any_rank(Call::kCallback, run_.stop_requested) || run_.best.is_out_of_patience() ||
               (options_.max_steps && position.applied_steps >= *options_.max_steps);
}

EpochResult EpochLoop::end_epoch() {
  Epoch& epoch = run_.epoch;
  loop_.finish_window();
  after_batch();
  run_.peers->compare_weights();
  const bool validates = options_.validation && options_.validate_every == 0;
  const auto validate_once = [&] {
    if (!validates || epoch.validated != 0) return;
    validate();
    epoch.validated = 1;
    finish_validation();
  };
  // A scheduler of the user's may read the validation's results.
  if (weights_to_validate(epoch.so_far.epoch) != Weights::kSwa) validate_once();
  if (epoch.so_far.steps_applied > 0) {
    if (std::exchange(epoch.scheduled, 1) == 0 && run_.follows_the_schedule())
      run_.schedule.owe_a_step(ScheduleBy::kEpoch);
    run_.schedule.settle();
    if (epoch.averaged == 0) run_.averages.end_epoch(epoch.so_far.epoch);
    epoch.averaged = 1;
  }
  validate_once();
  return std::exchange(epoch, {run_.device, epoch.so_far.epoch + 1}).result();
}

// Overflows stall by themselves, once the scale is at its floor.
void EpochLoop::check_progress(const EpochResult& last) const {
  constexpr int64_t kPatience = 50;
  if (epochs_ || is_ending_ || last.steps_applied > 0 || run_.position.idle_windows < kPatience ||
      run_.overflowed_scale)
    return;
  throw StalledError(c10::str("ampguard: max_steps cannot be reached: a whole epoch, and ", run_.position.idle_windows,
                              " windows in a row, have applied no step. ", loop_.why_idle()));
}

void EpochLoop::finish() {
  save();
  if (options_.validation && is_ending_ && run_.position.validated_at == 0 && !run_.stop_requested) {
    TORCH_WARN("ampguard: fit() has ended at step ", run_.position.applied_steps,
               ", before its first validation; set validate_every to fewer steps");
  }
  if (plateau_ != nullptr && plateau_->results_seen() == 0 && !options_.validation) {
    TORCH_WARN("ampguard: the ReduceOnPlateau has had no metric; give fit() validation batches, or call its step()");
  }
  if (run_.averages.average().count() == 0) return;
  const OnExit guard = run_.inside("the refresh of BatchNorm");
  run_.averages.put_into_model(/*has_only_paused=*/is_ending_);
  run_.refresh_statistics(batches_);
}

std::vector<EpochResult> EpochLoop::fit() {
  Epoch& epoch = run_.epoch;
  run_.random.go_back_to_the_load();
  // Batches that came through train_batch() alone are no part of this data's epoch.
  if (!epoch.random_at_start) epoch = {run_.device, epoch.so_far.epoch};
  run_.fitting = true;
  run_.stop_requested = false;
  const OnExit done([&] { run_.fitting = false; });
  steps_at_save_ = run_.position.applied_steps;
  // The file of a run that has ended must keep its live weights.
  if (run_.averages.has_replaced_the_weights()) saved_at_ = place();
  loop_.catch_up();
  after_batch();
  const int64_t steps_before = run_.position.applied_steps;
  std::vector<EpochResult> results;
  while ((!epochs_ || epoch.so_far.epoch < *epochs_) && (!is_ending_ || epoch.so_far.batches > 0)) {
    run_.averages.begin_epoch(epoch.so_far.epoch);
    run_.reporter.begin_epoch(epochs_, options_.max_steps, batches_.size());
    bool complete = false;
    run_.meetings.together(Call::kData, [&] { complete = go_through(); });
    results.push_back(complete ? end_epoch() : epoch.result());
    results.back().complete = complete;
    run_.reporter.end_epoch(results.back());
    if (!complete) break;
    run_.meetings.together(Call::kCallback, [&] {
      if (run_.options.callbacks.on_epoch) run_.options.callbacks.on_epoch(results.back());
    });
    if (options_.save_every == 0) save();
    after_batch();
    check_progress(results.back());
  }
  if (run_.position.applied_steps == steps_before && !results.empty() && results.back().steps_applied == 0 &&
      !is_ending_) {
    TORCH_WARN("ampguard: fit() has applied no step. ", loop_.why_idle());
  }
  finish();
  return results;
}

}  // namespace ampguard::internal
