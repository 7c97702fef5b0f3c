// The Trainer from one epoch to the next: validation, schedules by epoch, and stochastic weight averaging.
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <cmath>

#include "ampguard/averaging/batch_norm.h"
#include "ampguard/internal/checks.h"
#include "ampguard/internal/trainer_impl.h"
#include "ampguard/optim/optimizers.h"

namespace ampguard {
namespace {

// With our optimizers, the masters: an average of rounded weights would keep their rounding.
NamedTensors weights_to_average(torch::nn::Module& model, torch::optim::Optimizer& optimizer) {
  if (const auto* ours = dynamic_cast<const Optimizer*>(&optimizer)) return ours->master_weights();
  NamedTensors weights;
  for (const auto& item : model.named_parameters()) {
    if (item->is_floating_point()) weights.insert(item.key(), item.value());
  }
  return weights;
}

void load_average(torch::nn::Module& model, torch::optim::Optimizer& optimizer, const NamedTensors& average) {
  if (auto* ours = dynamic_cast<Optimizer*>(&optimizer)) {
    ours->load_weights(average);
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
  refresh_batch_norm(model, batches, [&](const Batch& batch) {
    const std::optional<Loss> loss = evaluate(batch);
    if (!loss) return false;
    const auto value = loss->mean.item<double>();
    return std::isfinite(value) && !(options.callbacks.veto && options.callbacks.veto(batch, value));
  });
}

std::vector<EpochResult> Trainer::fit(const Batches& batches, const FitOptions& options) {
  Impl& state = *impl_;
  internal::check_at_least("epochs", options.epochs, 1);
  if (state.options.swa) {
    AMPGUARD_CHECK_OPTION(state.options.swa->start_epoch < options.epochs, "swa.start_epoch",
                          state.options.swa->start_epoch, c10::str("below epochs (", options.epochs, ")"));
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
  const auto done = c10::make_scope_exit([&] { state.fitting = false; });
  std::vector<EpochResult> results;
  while (state.position.epoch.epoch < options.epochs) {
    state.begin_epoch();
    state.reporter.begin_epoch(options.epochs, batches.size());
    // An epoch that was broken off draws the same order again, and goes on after the batches that it has had.
    int64_t to_pass_over = state.position.epoch.batches;
    const internal::RandomSnapshot random_now(state.device);
    if (to_pass_over == 0) state.position.random_at_epoch_start = random_now;
    if (state.position.random_at_epoch_start) state.position.random_at_epoch_start->restore();
    batches.for_each([&](const Batch& batch) {
      if (to_pass_over == 0) {
        train_batch(batch);
      } else if (--to_pass_over == 0) {
        random_now.restore();
      }
    });
    TORCH_CHECK_VALUE(to_pass_over == 0, "ampguard: epoch ", state.position.epoch.epoch, " has already had ",
                      state.position.epoch.batches, " batches, and the data has fewer");
    TORCH_CHECK_VALUE(state.position.epoch.batches > 0, "ampguard: there are no batches for epoch ",
                      state.position.epoch.epoch);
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
  const auto put_back = c10::make_scope_exit([&] {
    random.restore();
    buffers.restore();
  });
  impl_->model.eval();

  double sum = 0;
  int64_t count = 0;
  batches.for_each([&](const Batch& batch) {
    const std::optional<Loss> loss = impl_->evaluate(batch);
    if (!loss) return;
    const auto value = loss->mean.item<double>();
    if (std::isfinite(value)) {
      sum += value * static_cast<double>(loss->count);
      count += loss->count;
    } else if (impl_->options.on_bad_batch != BadBatchPolicy::kSilent) {
      TORCH_WARN("ampguard: a validation batch was left out: its loss is ", value);
    }
  });
  return count > 0 ? std::optional(sum / static_cast<double>(count)) : std::nullopt;
}

}  // namespace ampguard
