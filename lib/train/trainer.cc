#include "ampguard/train/trainer.h"

#include <c10/util/ScopeExit.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <algorithm>
#include <cmath>

#include "ampguard/internal/anomaly.h"
#include "ampguard/internal/checks.h"
#include "ampguard/internal/precision.h"
#include "ampguard/internal/stock_optimizer.h"
#include "ampguard/internal/trainer_impl.h"

namespace ampguard {
namespace {

TrainerOptions checked(const TrainerOptions& options) {
  AMPGUARD_CHECK_OPTION(options.precision == at::kFloat || internal::is_narrow(options.precision), "precision",
                        options.precision, "Half, BFloat16 or Float");
  internal::check_at_least("accumulate", options.accumulate, 1);
  internal::check_at_least("max_non_finite_losses", options.max_non_finite_losses, 1);
  if (options.swa) {
    internal::check_at_least("swa.start_epoch", options.swa->start_epoch, 0);
    internal::check_at_least("swa.anneal_epochs", options.swa->anneal_epochs, 0);
    internal::check_non_negative("swa.lr", options.swa->lr.value_or(0));
  }
  return options;
}

at::Device device_of(const torch::optim::Optimizer& optimizer) {
  const Tensors parameters = internal::parameters_of(optimizer);
  TORCH_CHECK_VALUE(!parameters.empty(), "ampguard: the Trainer's optimizer has no parameters");
  return parameters.front().device();
}

GradScalerOptions scaler_options(const torch::nn::Module& model, const TrainerOptions& options) {
  const auto is_fp16 = [](const at::Tensor& weight) { return weight.scalar_type() == at::kHalf; };
  return options.scaler.value_or(
      GradScalerOptions{.enabled = options.precision == at::kHalf || std::ranges::any_of(model.parameters(), is_fp16)});
}

// A loader may reuse its tensors, and a loss function may change them.
Batch copy_of(const Batch& batch) {
  Batch copy;
  for (const at::Tensor& tensor : batch) copy.push_back(tensor.defined() ? tensor.detach().clone() : tensor);
  return copy;
}

std::string why_left_out(const BatchResult& result) {
  const std::string batch = c10::str("ampguard: batch ", result.index, " was left out: ");
  if (result.status == BatchStatus::kNoLoss) return batch + "it has no loss";
  if (result.status == BatchStatus::kVetoed) return batch + "it was vetoed";
  return c10::str(batch, "its loss is ", result.loss.value_or(NAN));
}

}  // namespace

Trainer::Impl::Impl(torch::nn::Module& trained, torch::optim::Optimizer& stepper, LossFunction loss,
                    const TrainerOptions& given)
    : model(trained),
      optimizer(stepper),
      loss_function(std::move(loss)),
      options(checked(given)),
      device(device_of(stepper)),
      scaler(device, scaler_options(trained, given)),
      reporter(given) {
  TORCH_CHECK_VALUE(loss_function, "ampguard: the Trainer's loss function is empty");
}

BatchResult Trainer::Impl::run_micro_batch(const Batch& batch) {
  loaded_random.reset();
  mid_batch = true;
  const auto done = c10::make_scope_exit([&] { mid_batch = false; });
  const Batch kept = options.retry_overflow ? copy_of(batch) : Batch();
  const Tensors parameters = internal::parameters_of(optimizer);
  internal::clear_gradients(parameters);
  const internal::BufferSnapshot buffers(model);
  const internal::RandomSnapshot random(device);
  auto leave_out = c10::make_scope_exit([&] {
    internal::clear_gradients(parameters);
    buffers.restore();
    random.restore();
  });

  // LibTorch's anomaly mode goes on recording tracebacks, but must not raise: a routine overflow makes NaNs too.
  std::optional<internal::AnomalyGuard> quietened;
  if (internal::libtorch_checks_for_nan()) quietened.emplace(/*check_nan=*/false);
  const bool watched = options.detect_anomaly || quietened;

  BatchResult result{.index = position.batches_seen};
  const std::optional<Loss> loss = evaluate(batch);
  if (!loss) return result;
  const auto value = loss->mean.item<double>();
  result.loss = value;
  result.count = loss->count;
  if (!std::isfinite(value)) {
    result.status = BatchStatus::kNonFiniteLoss;
    return result;
  }
  if (options.callbacks.veto && options.callbacks.veto(batch, value)) {
    result.status = BatchStatus::kVetoed;
    return result;
  }

  // On the mean, and weighted afterwards: backward on a sum over many tokens would overflow fp16.
  scaler.scale(loss->mean).backward({}, /*retain_graph=*/watched);
  anomaly = watched ? internal::find_anomaly(loss->mean, parameters) : "";
  if (!anomaly.empty()) {
    result.status = BatchStatus::kAnomalous;
    return result;
  }
  if (options.accumulate > 1) window.absorb(parameters, loss->count);
  if (!window.buffers_at_start) window.buffers_at_start = buffers;
  if (options.retry_overflow) window.kept.push_back({kept, random});
  leave_out.release();

  position.epoch_loss_sum += value * static_cast<double>(loss->count);
  position.epoch_count += loss->count;
  result.status = BatchStatus::kUsed;
  return result;
}

StepResult Trainer::Impl::step_on(const internal::Window& closing, const Tensors& parameters) {
  const auto even_on_error = c10::make_scope_exit([&] { scaler.abandon(); });
  closing.hand_over(parameters);
  StepResult step = scaler.step(optimizer, std::max<int64_t>(closing.total_count, 1));
  scaler.update();
  return step;
}

StepResult Trainer::Impl::retry(const internal::Window& closing, const Tensors& parameters,
                                const StepResult& overflow) {
  const internal::RandomSnapshot random(device);
  mid_batch = true;
  const auto give_back = c10::make_scope_exit([&] {
    random.restore();
    mid_batch = false;
  });
  // A NaN of the model's own must not take the scale all the way down.
  auto one_backoff = c10::make_scope_exit([&, state = scaler.state()] { scaler.load_state(state); });
  std::optional<internal::AnomalyGuard> quietened;
  if (internal::libtorch_checks_for_nan()) quietened.emplace(/*check_nan=*/false);

  while (scaler.state().floor_streak == 0) {
    if (closing.buffers_at_start) closing.buffers_at_start->restore();
    internal::clear_gradients(parameters);
    internal::Window again;
    for (const internal::Window::Kept& kept : closing.kept) {
      kept.random.restore();
      const std::optional<Loss> loss = evaluate(copy_of(kept.batch));
      if (!loss) return overflow;
      scaler.scale(loss->mean).backward();
      if (options.accumulate > 1) again.absorb(parameters, loss->count);
    }
    if (StepResult step = step_on(again, parameters); step.non_finite_elements() == 0) {
      one_backoff.release();
      return step;
    }
  }
  return overflow;
}

StepResult Trainer::Impl::close_window() {
  const internal::Window closing = std::exchange(window, {});
  const Tensors parameters = internal::parameters_of(optimizer);
  bool applied = false;
  const auto tidy_up = c10::make_scope_exit([&] {
    internal::clear_gradients(parameters);
    internal::clear_gradients(model.parameters());
    if (!applied && closing.buffers_at_start) closing.buffers_at_start->restore();
    position.applied_steps += applied ? 1 : 0;
    ++(applied ? position.epoch.steps_applied : position.epoch.steps_skipped);
  });

  StepResult step = step_on(closing, parameters);
  if (options.retry_overflow && step.non_finite_elements() > 0) step = retry(closing, parameters, step);
  overflowed_scale = step.non_finite_elements() > 0 ? std::optional(step.scale()) : std::nullopt;
  applied = !step.stalled() && step.applied();
  if (applied && scheduled_by(ScheduleBy::kAppliedStep)) options.scheduler->step();
  return step;
}

void Trainer::Impl::announce(const StepResult& step) {
  reporter.step(step, position.applied_steps, position.epoch.epoch);
  step.outcome();  // throws if training has stalled
  if (options.callbacks.on_step) options.callbacks.on_step(step);
}

void Trainer::Impl::complain_about(const BatchResult& result) {
  if (result.status == BatchStatus::kUsed) return;
  if (result.status == BatchStatus::kAnomalous) {
    throw BadBatchError(
        c10::str("ampguard: batch ", result.index, " has a non-finite gradient even at scale 1: ", anomaly));
  }
  if (result.status == BatchStatus::kNonFiniteLoss) {
    if (options.on_bad_batch == BadBatchPolicy::kStop) throw BadBatchError(why_left_out(result));
    if (position.non_finite_streak >= options.max_non_finite_losses) {
      throw StalledError(c10::str("ampguard: ", position.non_finite_streak,
                                  " losses in a row were not finite, the last in batch ", result.index,
                                  ". None of them was used. Look at the data, and for an overflow in "
                                  "the forward pass."));
    }
  }
  if (options.on_bad_batch != BadBatchPolicy::kSilent) {
    TORCH_WARN(why_left_out(result));
  }
}

Trainer::Trainer(torch::nn::Module& model, torch::optim::Optimizer& optimizer, LossFunction loss,
                 const TrainerOptions& options)
    : impl_(std::make_unique<Impl>(model, optimizer, std::move(loss), options)) {}

Trainer::~Trainer() = default;
Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;

BatchResult Trainer::train_batch(const Batch& batch) {
  Impl& state = *impl_;
  BatchResult result = state.run_micro_batch(batch);
  ++state.position.batches_seen;
  ++state.position.epoch.batches;
  if (result.status != BatchStatus::kUsed) ++state.position.epoch.batches_left_out;
  if (result.status == BatchStatus::kNonFiniteLoss) {
    ++state.position.non_finite_streak;
  } else if (result.loss) {
    state.position.non_finite_streak = 0;
  }
  if (++state.window.batches >= state.options.accumulate) result.step = state.close_window();

  state.reporter.batch(result, state.position.epoch);
  if (state.options.callbacks.on_batch) state.options.callbacks.on_batch(batch, result);
  if (result.step) state.announce(*result.step);
  state.complain_about(result);
  return result;
}

std::optional<StepResult> Trainer::finish_window() {
  if (impl_->window.batches == 0) return std::nullopt;
  StepResult step = impl_->close_window();
  impl_->announce(step);
  return step;
}

Diagnoser Trainer::diagnoser() const {
  return {
      impl_->model,
      impl_->loss_function,
      {.precision = impl_->options.precision, .scale = impl_->overflowed_scale.value_or(impl_->scaler.get_scale())}};
}

int64_t Trainer::applied_steps() const { return impl_->position.applied_steps; }
int64_t Trainer::epochs_done() const { return impl_->position.epoch.epoch; }
const GradScaler& Trainer::scaler() const { return impl_->scaler; }
const WeightAverage& Trainer::average() const { return impl_->average; }

}  // namespace ampguard
