// The Trainer from one epoch to the next: validation, schedules by epoch, and stochastic weight averaging.
#include <c10/core/GradMode.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <algorithm>
#include <cmath>

#include "ampguard/averaging/batch_norm.h"
#include "ampguard/internal/buffer_merge.h"
#include "ampguard/internal/checks.h"
#include "ampguard/internal/fused_optimizer.h"
#include "ampguard/internal/on_exit.h"
#include "ampguard/internal/trainer_impl.h"
#include "ampguard/optim/optimizers.h"

namespace ampguard {
namespace {

// With our optimizers, the masters: an average of rounded weights would keep their rounding.
NamedTensors weights_to_average(torch::nn::Module& model, torch::optim::Optimizer& optimizer) {
  if (auto* fused = internal::FusedOptimizer::behind(optimizer)) return fused->own_masters();
  NamedTensors weights;
  for (const auto& item : model.named_parameters()) {
    if (item->is_floating_point()) weights.insert(item.key(), item.value());
  }
  return weights;
}

void load_average(torch::nn::Module& model, torch::optim::Optimizer& optimizer, const NamedTensors& average) {
  if (auto* ours = dynamic_cast<Optimizer*>(&optimizer)) {
    // One at a time, so that a sharded model is never whole.
    for (const auto& item : average)
      ours->load_weights(internal::FusedOptimizer::behind(optimizer)->joined({{item.key(), *item}}));
    return;
  }
  const NamedTensors weights = model.named_parameters();
  for (const auto& item : average) weights[item.key()].detach().copy_(item.value());
}

}  // namespace

void Trainer::Impl::begin_epoch() {
  if (!options.swa || !options.swa->lr || !averaging()) return;
  auto& groups = optimizer.param_groups();
  for (size_t group = 0; group < groups.size(); ++group) {
    if (group == position.rates_before_averaging.size())
      position.rates_before_averaging.push_back(groups[group].options().get_lr());
    groups[group].options().set_lr(swa_learning_rate(*options.swa, position.rates_before_averaging[group],
                                                     position.epoch.epoch - options.swa->start_epoch));
  }
}

EpochResult Trainer::Impl::end_epoch() {
  if (position.epoch.steps_applied > 0) {
    if (averaging()) average.update(weights_to_average(model, optimizer));
    if (scheduled_by(ScheduleBy::kEpoch)) options.scheduler->step();
  }
  if (position.epoch_count > 0)
    position.epoch.loss = position.epoch_loss_sum / static_cast<double>(position.epoch_count);
  position.epoch_loss_sum = 0;
  position.epoch_count = 0;
  position.random_at_epoch_start.reset();
  return std::exchange(position.epoch, {.epoch = position.epoch.epoch + 1});
}

void Trainer::Impl::finish_averaging(const Batches& batches) {
  load_average(model, optimizer, average.weights());
  const auto forward = [&](const Batch& batch) {
    const std::optional<Loss> loss = evaluate(batch);
    if (!loss) return false;
    const auto value = loss->mean.item<double>();
    return std::isfinite(value) && !(options.callbacks.veto && options.callbacks.veto(batch, value));
  };
  const internal::BufferSnapshot before(model);
  std::vector<double> counted;
  const auto refresh = [&] { return internal::Note{static_cast<double>(refresh_batch_norm(model, batches, forward))}; };
  internal::OnExit on_error([&] { before.restore(); });
  for (const internal::Note& note : on_each_rank(internal::Call::kRefresh, refresh)) counted.push_back(note[0]);
  on_error.release();
  if (team) internal::merge_buffers(team->ranks(), model.buffers(), before.saved(), counted);
}

// An epoch that was broken off draws the same order again, and goes on after the batches that it has had.
void Trainer::Impl::go_through(const Batches& batches) {
  const auto train = [&](const Batch& batch) { train_batch(batch); };
  const int64_t already_had = position.epoch.batches;
  const internal::RandomSnapshot random_now(device);
  if (already_had == 0) position.random_at_epoch_start = random_now;
  int64_t found = 0;
  if (batches.seek()) {
    found = batches.size().value_or(0);
    batches.seek()(position.epoch.epoch, already_had, train);
  } else {
    if (position.random_at_epoch_start) position.random_at_epoch_start->restore();
    batches.for_each([&](const Batch& batch) {
      if (++found > already_had) train(batch);
      if (found == already_had) random_now.restore();
    });
    if (found < already_had) random_now.restore();
  }
  finish_data();
  // One rank's data may have ended before the run was broken off.
  const std::vector<internal::Note> notes = meet(internal::Call::kFit, {static_cast<double>(found)});
  TORCH_CHECK_VALUE(std::ranges::max(notes)[0] >= static_cast<double>(already_had), "ampguard: epoch ",
                    position.epoch.epoch, " has already had ", already_had, " batches, and the data has fewer");
  TORCH_CHECK_VALUE(position.epoch.batches > 0, "ampguard: there are no batches for epoch ", position.epoch.epoch);
}

std::vector<EpochResult> Trainer::fit(const Batches& batches, const FitOptions& options) {
  Impl& state = *impl_;
  internal::check_at_least("epochs", options.epochs, 1);
  if (state.options.swa) {
    AMPGUARD_CHECK_OPTION(state.options.swa->start_epoch < options.epochs, "swa.start_epoch",
                          state.options.swa->start_epoch, c10::str("below epochs (", options.epochs, ")"));
  }
  const internal::Note plan = {static_cast<double>(options.epochs), options.validation ? 1.0 : 0.0};
  for (const internal::Note& theirs : state.meet(internal::Call::kFit, plan)) {
    if (theirs != plan)
      throw RankError("ampguard: fit() needs the same epochs on every rank, and validation on all or none");
  }
  // Building a data loader draws random numbers, and that may have happened since load().
  if (const auto loaded = std::exchange(state.loaded_random, std::nullopt)) loaded->restore();
  // Batches that came through train_batch() alone are no part of this data's epoch.
  if (!state.position.random_at_epoch_start) {
    state.position.epoch = {.epoch = state.position.epoch.epoch};
    state.position.epoch_loss_sum = 0;
    state.position.epoch_count = 0;
  }
  state.fitting = true;
  const internal::OnExit done([&] { state.fitting = false; });
  std::vector<EpochResult> results;
  while (state.position.epoch.epoch < options.epochs) {
    state.begin_epoch();
    state.reporter.begin_epoch(options.epochs, batches.size());
    state.go_through(batches);
    finish_window();
    const std::optional<double> validation_loss = options.validation ? validate(*options.validation) : std::nullopt;
    results.push_back(state.end_epoch());
    results.back().validation_loss = validation_loss;
    state.reporter.end_epoch(results.back());
    if (state.options.callbacks.on_epoch) state.options.callbacks.on_epoch(results.back());
  }
  if (state.average.count() > 0) state.finish_averaging(batches);
  return results;
}

std::optional<double> Trainer::validate(const Batches& batches) {
  const at::NoGradGuard no_grad;
  const internal::ModeGuard modes(impl_->model);
  const internal::RandomSnapshot random(impl_->device);
  const internal::BufferSnapshot buffers(impl_->model);
  const internal::OnExit put_back([&] {
    random.restore();
    buffers.restore();
  });
  impl_->model.eval();

  internal::Note mine = {};
  const auto add_loss = [&](const Batch& batch) {
    const std::optional<Loss> loss = impl_->evaluate(batch);
    if (!loss) return;
    const auto value = loss->mean.item<double>();
    if (std::isfinite(value)) {
      mine[0] += value * static_cast<double>(loss->count);
      mine[1] += static_cast<double>(loss->count);
    } else if (impl_->options.on_bad_batch != BadBatchPolicy::kSilent) {
      TORCH_WARN("ampguard: a validation batch was left out: its loss is ", value);
    }
  };
  const auto add_losses = [&] {
    batches.for_each(add_loss);
    return mine;
  };
  impl_->meet(internal::Call::kValidate);
  double sum = 0;
  double count = 0;
  for (const internal::Note& note : impl_->on_each_rank(internal::Call::kValidate, add_losses)) {
    sum += note[0];
    count += note[1];
  }
  return count > 0 ? std::optional(sum / count) : std::nullopt;
}

}  // namespace ampguard
