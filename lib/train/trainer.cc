// The order of a run, from one epoch to the next. internal/batch_loop.cc has the order within an epoch.
#include "ampguard/train/trainer.h"

#include <c10/core/GradMode.h>

#include <cmath>

#include "ampguard/averaging/batch_norm.h"
#include "ampguard/base/internal/on_exit.h"
#include "ampguard/checkpoint/checkpoint.h"
#include "ampguard/train/internal/batch_loop.h"

namespace ampguard {

using internal::Call;

struct Trainer::Impl : internal::Run {
  using Run::Run;

  void go_through(const Batches& batches);
  void check_same_batches(int64_t found, int64_t rows);
  EpochResult end_epoch();
  void finish_averaging(const Batches& batches);

  internal::BatchLoop loop{*this};
  bool fitting = false;
};

// `found` batches with `rows` in all were passed over on this rank, in place of those that the epoch has had.
void Trainer::Impl::check_same_batches(int64_t found, int64_t rows) {
  struct PassedOver {
    int64_t batches;
    int64_t rows;
  };
  PassedOver all = {};
  // One rank's data may have ended before the run was broken off.
  for (const PassedOver& each : meetings.meet(Call::kFit, PassedOver{found, rows})) {
    all = {.batches = std::max(all.batches, each.batches), .rows = all.rows + each.rows};
  }
  const EpochResult& had = epoch.so_far;
  TORCH_CHECK_VALUE(all.batches >= had.batches, "ampguard: epoch ", had.epoch, " has already had ", had.batches,
                    " batches, and the data has fewer");
  TORCH_CHECK_VALUE(all.rows == 0 || epoch.batch_rows == 0 || all.rows == epoch.batch_rows * had.batches,
                    "ampguard: epoch ", had.epoch, " has already had ", had.batches, " batches of ", epoch.batch_rows,
                    " rows, but as many of these hold ", all.rows, " rows. Finish the epoch at the old batch size.");
}

// An epoch that was broken off draws the same numbers again, and goes on after the batches that it has had.
void Trainer::Impl::go_through(const Batches& batches) {
  const int64_t already_had = epoch.so_far.batches;
  TORCH_CHECK_VALUE(already_had == 0 || epoch.order == 0 || batches.order() == 0 || epoch.order == batches.order(),
                    "ampguard: epoch ", epoch.so_far.epoch,
                    " began with other rows, another batch size or another seed. Finish the epoch as it began.");
  epoch.order = batches.order();
  const internal::RandomSnapshot random_now(device);
  const internal::RandomSnapshot at_start = epoch.random_at_start.value_or(random_now);
  epoch.random_at_start = at_start;
  const bool seeks = static_cast<bool>(batches.seek());
  int64_t turn = seeks ? already_had : 0;
  int64_t rows_passed_over = 0;
  bool has_checked = false;
  const auto check_once = [&] {
    if (!std::exchange(has_checked, true))
      check_same_batches(seeks ? batches.size().value_or(0) : turn, rows_passed_over);
  };

  std::optional<internal::RandomSnapshot> source_began_at;
  const auto hand_to_source = [&] {
    if (turn == 0) at_start.restore();
    if (turn > 0 && turn <= already_had && !epoch.source_draws.replay(turn) && turn == already_had)
      random_now.restore();
    if (turn > 0 && turn >= already_had) source_began_at.emplace(device);
  };
  const auto take_from_source = [&] {
    if (const auto before = std::exchange(source_began_at, std::nullopt)) epoch.source_draws.note(turn, *before, seeks);
  };
  const auto visit = [&](const Batch& batch) {
    take_from_source();
    if (turn >= already_had) {
      check_once();
      loop.train_batch(batch);
    } else {
      rows_passed_over += internal::rows_of(batch);
    }
    ++turn;
    hand_to_source();
  };
  {
    const internal::OnExit also_on_error([&] {
      take_from_source();
      if (turn < already_had) random_now.restore();
    });
    hand_to_source();
    seeks ? batches.seek()(epoch.so_far.epoch, already_had, visit) : batches.for_each(visit);
  }
  check_once();
  loop.finish_data();
  TORCH_CHECK_VALUE(epoch.so_far.batches > 0, "ampguard: there are no batches for epoch ", epoch.so_far.epoch);
}

EpochResult Trainer::Impl::end_epoch() {
  if (epoch.so_far.steps_applied > 0) {
    if (std::exchange(epoch.scheduled, 1) == 0) owe_the_schedule(ScheduleBy::kEpoch);
    schedule.settle();
    averages.end_epoch(epoch.so_far.epoch);
  }
  if (epoch.loss_count > 0) epoch.so_far.loss = epoch.loss_sum / static_cast<double>(epoch.loss_count);
  return std::exchange(epoch, {device, epoch.so_far.epoch + 1}).so_far;
}

void Trainer::Impl::finish_averaging(const Batches& batches) {
  const internal::OnExit guard = inside("the refresh of BatchNorm");
  stepper->load_own_weights(model, averages.average().weights());
  const auto forward = [&](const Batch& batch) {
    const std::optional<Loss> loss = evaluate(batch);
    if (!loss) return false;
    const auto value = loss->mean.item<double>();
    return std::isfinite(value) && !(options.callbacks.veto && options.callbacks.veto(batch, value));
  };
  const internal::BufferSnapshot before(model);
  internal::OnExit on_error([&] { before.restore(); });
  const std::vector<double> counted =
      peers->pass(Call::kRefresh, [&] { return static_cast<double>(refresh_batch_norm(model, batches, forward)); });
  on_error.release();
  peers->merge_buffers(before.saved(), counted);
}

Trainer::Trainer(torch::nn::Module& model, torch::optim::Optimizer& optimizer, LossFunction loss,
                 const TrainerOptions& options) {
  // An option that only one rank refuses has to stop the others too.
  internal::Meetings alone;
  (options.ranks ? options.ranks->meetings() : alone).together(Call::kStart, [&] {
    impl_ = std::make_unique<Impl>(model, optimizer, std::move(loss), options);
  });
  impl_->peers->start();
}

Trainer::~Trainer() = default;
Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;

BatchResult Trainer::train_batch(const Batch& batch) { return impl_->loop.train_batch(batch); }
void Trainer::finish_data() { impl_->loop.finish_data(); }
std::optional<StepResult> Trainer::finish_window() { return impl_->loop.finish_window(); }

std::vector<EpochResult> Trainer::fit(const Batches& batches, const FitOptions& options) {
  Impl& run = *impl_;
  run.check_ready_for("fit");
  TORCH_CHECK(!run.fitting, "ampguard: fit() from inside fit()");
  internal::check_at_least("epochs", options.epochs, 1);
  if (run.options.swa) {
    AMPGUARD_CHECK_OPTION(run.options.swa->start_epoch < options.epochs, "swa.start_epoch",
                          run.options.swa->start_epoch, c10::str("below epochs (", options.epochs, ")"));
  }
  struct Plan {
    int64_t epochs;
    bool validates;
  };
  for (const Plan& theirs : run.meetings.meet(Call::kFit, Plan{options.epochs, options.validation.has_value()})) {
    if (theirs.epochs == options.epochs && theirs.validates == options.validation.has_value()) continue;
    throw RankError("ampguard: fit() needs the same epochs on every rank, and validation on all or none");
  }
  run.random.go_back_to_the_load();
  // Batches that came through train_batch() alone are no part of this data's epoch.
  if (!run.epoch.random_at_start) run.epoch = {run.device, epochs_done()};
  run.fitting = true;
  const internal::OnExit done([&] { run.fitting = false; });
  run.loop.catch_up();
  const int64_t steps_before = applied_steps();
  std::vector<EpochResult> results;
  while (epochs_done() < options.epochs) {
    run.averages.begin_epoch(epochs_done());
    run.reporter.begin_epoch(options.epochs, batches.size());
    run.meetings.together(Call::kData, [&] { run.go_through(batches); });
    finish_window();
    run.peers->compare_weights();
    const std::optional<double> validation_loss = options.validation ? validate(*options.validation) : std::nullopt;
    results.push_back(run.end_epoch());
    results.back().validation_loss = validation_loss;
    run.reporter.end_epoch(results.back());
    run.meetings.together(Call::kCallback, [&] {
      if (run.options.callbacks.on_epoch) run.options.callbacks.on_epoch(results.back());
    });
  }
  if (applied_steps() == steps_before && !results.empty() && results.back().steps_applied == 0) {
    TORCH_WARN("ampguard: fit() has applied no step. ", run.loop.why_idle());
  }
  if (average().count() > 0) run.finish_averaging(batches);
  return results;
}

std::optional<double> Trainer::validate(const Batches& batches) {
  const internal::OnExit guard = impl_->inside("validate()");
  const at::NoGradGuard no_grad;
  const internal::OnExit modes = internal::keep_modes(impl_->model);
  const internal::OnExit put_back = internal::leave_no_traces(impl_->model, impl_->device);
  impl_->model.eval();

  struct Losses {
    double sum = 0;
    double count = 0;
  };
  const auto add_losses = [&] {
    Losses mine;
    batches.for_each([&](const Batch& batch) {
      const std::optional<Loss> loss = impl_->evaluate(batch);
      if (!loss) return;
      const auto value = loss->mean.item<double>();
      if (std::isfinite(value)) {
        mine.sum += value * loss->weight();
        mine.count += loss->weight();
      } else if (impl_->options.on_bad_batch != BadBatchPolicy::kSilent) {
        TORCH_WARN("ampguard: a validation batch was left out: its loss is ", value);
      }
    });
    return mine;
  };
  impl_->meetings.meet(Call::kValidate);
  Losses all;
  for (const Losses& each : impl_->peers->pass(Call::kValidate, add_losses)) {
    all = {.sum = all.sum + each.sum, .count = all.count + each.count};
  }
  return all.count > 0 ? std::optional(all.sum / all.count) : std::nullopt;
}

void Trainer::save(const std::filesystem::path& path) const { impl_->save(path); }

void Trainer::load(const std::filesystem::path& path) try {
  TORCH_CHECK(impl_->running == nullptr && !impl_->fitting,
              "training is under way; throw from the callback to leave fit() first");
  impl_->load(path);
} catch (const c10::Error& error) {
  throw CheckpointError("ampguard: cannot load " + path.string() + ": " + error.what_without_backtrace());
}

Diagnoser Trainer::diagnoser() const {
  const double scale = impl_->scale.overflowed_scale.value_or(impl_->scaler.get_scale());
  return {impl_->model, impl_->loss_function, {.precision = impl_->options.precision, .scale = scale}};
}

int64_t Trainer::applied_steps() const { return impl_->position.applied_steps; }
int64_t Trainer::epochs_done() const { return impl_->epoch.so_far.epoch; }
const GradScaler& Trainer::scaler() const { return impl_->scaler; }
const WeightAverage& Trainer::average() const { return impl_->averages.average(); }

}  // namespace ampguard
