#include "ampguard/train/trainer.h"

#include <torch/optim/schedulers/lr_scheduler.h>

#include <algorithm>
#include <cmath>

#include "ampguard/internal/anomaly.h"
#include "ampguard/internal/checks.h"
#include "ampguard/internal/fused_optimizer.h"
#include "ampguard/internal/modules.h"
#include "ampguard/internal/on_exit.h"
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

Batch without_rows(const Batch& batch) {
  Batch emptied;
  for (const at::Tensor& tensor : batch) {
    const bool has_rows = tensor.defined() && tensor.layout() == at::kStrided && tensor.dim() > 0;
    emptied.push_back(has_rows ? tensor.detach().narrow(0, 0, 0).clone() : tensor);
  }
  return emptied;
}

// A batch with no loss has a count of 0.
internal::Note note_of(const BatchResult& result) {
  return {static_cast<double>(result.status), result.loss.value_or(0), static_cast<double>(result.count)};
}

BatchResult result_in(const internal::Note& note, int64_t index) {
  return {.index = index,
          .status = static_cast<BatchStatus>(note[0]),
          .loss = note[2] > 0 ? std::optional(note[1]) : std::nullopt,
          .count = static_cast<int64_t>(note[2])};
}

bool was_left_out(const BatchResult& result) {
  return result.status != BatchStatus::kUsed && result.status != BatchStatus::kNoData;
}

bool is_non_finite(const BatchResult& result) {
  return result.status == BatchStatus::kNonFiniteLoss || result.status == BatchStatus::kNonFiniteStatistics;
}

std::string why_left_out(const std::string& name, const BatchResult& result) {
  const std::string batch = "ampguard: " + name + " was left out: ";
  if (result.status == BatchStatus::kNoLoss) return batch + "it has no loss";
  if (result.status == BatchStatus::kVetoed) return batch + "it was vetoed";
  if (result.status == BatchStatus::kNonFiniteStatistics) return batch + "it overflows BatchNorm's running statistics";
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
  const internal::FusedOptimizer* fused = internal::FusedOptimizer::behind(optimizer);
  TORCH_CHECK_VALUE(options.ranks || fused == nullptr || !fused->sharding(),
                    "ampguard: an earlier Trainer has sharded this optimizer, so another needs the same ranks");
}

void Trainer::Impl::forward_and_backward(const Batch& batch, bool watched, const internal::BufferSnapshot& buffers,
                                         BatchResult& result) {
  const std::optional<Loss> loss = evaluate(batch);
  if (!loss) return;
  const auto value = loss->mean.item<double>();
  result.loss = value;
  result.count = loss->count;
  if (!std::isfinite(value)) {
    result.status = BatchStatus::kNonFiniteLoss;
    return;
  }
  // An infinite variance normalises to zeros, so the loss does not show it, and no later batch would undo it.
  if (!internal::statistics_are_finite(model) && !buffers.still_finite()) {
    result.status = BatchStatus::kNonFiniteStatistics;
    return;
  }
  if (options.callbacks.veto && options.callbacks.veto(batch, value)) {
    result.status = BatchStatus::kVetoed;
    return;
  }

  if (team) team->before_backward(*loss, /*undecided=*/watched);
  // On the mean, and weighted afterwards: backward on a sum over many tokens would overflow fp16.
  scaler.scale(loss->mean).backward({}, /*retain_graph=*/watched);
  anomaly = watched ? internal::find_anomaly(loss->mean, internal::parameters_of(optimizer)) : "";
  result.status = anomaly.empty() ? BatchStatus::kUsed : BatchStatus::kAnomalous;
  if (team && anomaly.empty()) team->keep_gradients(loss->count);
}

std::vector<BatchResult> Trainer::Impl::run_micro_batch(const Batch* batch) {
  loaded_random.reset();
  mid_batch = true;
  const internal::OnExit done([&] { mid_batch = false; });
  const Batch kept = options.retry_overflow && batch != nullptr ? copy_of(*batch) : Batch();
  const Tensors parameters = internal::parameters_of(optimizer);
  internal::clear_gradients(parameters);
  const internal::BufferSnapshot buffers(model);
  const internal::RandomSnapshot random(device);
  internal::OnExit leave_out([&] {
    internal::clear_gradients(parameters);
    buffers.restore();
    random.restore();
  });

  // LibTorch's anomaly mode goes on recording tracebacks, but must not raise: a routine overflow makes NaNs too.
  std::optional<internal::AnomalyGuard> quietened;
  if (internal::libtorch_checks_for_nan()) quietened.emplace(/*check_nan=*/false);

  const auto pass = [&] {
    BatchResult mine{.status = batch != nullptr ? BatchStatus::kNoLoss : BatchStatus::kNoData};
    if (batch != nullptr) forward_and_backward(*batch, options.detect_anomaly || quietened, buffers, mine);
    return note_of(mine);
  };
  const bool closes = window.batches + 1 >= options.accumulate;
  std::vector<BatchResult> results;
  for (const internal::Note& note : on_each_rank(internal::Call::kBatch, pass, &window, closes)) {
    results.push_back(result_in(note, position.batches_seen));
  }
  const BatchResult& mine = results[rank()];
  if (mine.status != BatchStatus::kUsed) return results;

  if (team && closes) {
    window.total_count += mine.count;  // its gradients are already under way
  } else if (options.accumulate > 1) {
    window.absorb(parameters, mine.count);
  }
  if (!window.buffers_at_start) window.buffers_at_start = buffers;
  if (options.retry_overflow) window.kept.push_back({kept, random});
  leave_out.release();
  return results;
}

StepResult Trainer::Impl::step_on(const internal::Window& closing, const Tensors& parameters) {
  const internal::OnExit even_on_error([&] { scaler.abandon(); });
  if (!team) closing.hand_over(parameters);
  StepResult step =
      team ? team->step(scaler, closing) : scaler.step(optimizer, std::max<int64_t>(closing.total_count, 1));
  scaler.update();
  return step;
}

StepResult Trainer::Impl::retry(const internal::Window& closing, const Tensors& parameters,
                                const StepResult& overflow) {
  const internal::RandomSnapshot random(device);
  mid_batch = true;
  const internal::OnExit give_back([&] {
    random.restore();
    mid_batch = false;
  });
  // A NaN of the model's own must not take the scale all the way down.
  internal::OnExit one_backoff([&, state = scaler.state()] { scaler.load_state(state); });
  std::optional<internal::AnomalyGuard> quietened;
  if (internal::libtorch_checks_for_nan()) quietened.emplace(/*check_nan=*/false);

  while (scaler.state().floor_streak == 0) {
    if (closing.buffers_at_start) closing.buffers_at_start->restore();
    internal::clear_gradients(parameters);
    internal::Window again;
    again.buffers_at_start = closing.buffers_at_start;
    constexpr internal::Note kLostALoss = {1};
    const auto run_again = [&]() -> internal::Note {
      for (const internal::Window::Kept& kept : closing.kept) {
        kept.random.restore();
        const std::optional<Loss> loss = evaluate(copy_of(kept.batch));
        if (!loss) return kLostALoss;
        if (team) team->before_backward(*loss, /*undecided=*/false);
        scaler.scale(loss->mean).backward();
        if (team) team->keep_gradients(loss->count);
        if (team || options.accumulate > 1) again.absorb(parameters, loss->count);
      }
      return {};
    };
    if (std::ranges::count(on_each_rank(internal::Call::kStep, run_again, &again), kLostALoss) > 0) return overflow;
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
  const internal::OnExit tidy_up([&] {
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

void Trainer::Impl::complain_about(const std::vector<BatchResult>& results, const std::vector<std::string>& anomalies) {
  const auto name_batch = [&](size_t of_rank) {
    return c10::str("batch ", results[of_rank].index, team ? c10::str(" of rank ", of_rank) : "");
  };
  const auto first_that = [&](const auto& holds) {
    return static_cast<size_t>(std::ranges::find_if(results, holds) - results.begin());
  };
  const auto is_anomalous = [](const BatchResult& result) { return result.status == BatchStatus::kAnomalous; };
  // What stops one rank has to stop them all.
  if (const size_t culprit = first_that(is_anomalous); culprit < results.size()) {
    throw BadBatchError(c10::str("ampguard: ", name_batch(culprit),
                                 " has a non-finite gradient even at scale 1: ", anomalies.at(culprit)));
  }
  if (const size_t culprit = first_that(is_non_finite); culprit < results.size()) {
    if (options.on_bad_batch == BadBatchPolicy::kStop)
      throw BadBatchError(why_left_out(name_batch(culprit), results[culprit]));
    if (position.non_finite_streak >= options.max_non_finite_losses) {
      const bool by_loss = results[culprit].status == BatchStatus::kNonFiniteLoss;
      throw StalledError(c10::str("ampguard: ", position.non_finite_streak,
                                  by_loss ? " losses" : " losses or BatchNorm statistics",
                                  " in a row were not finite, the last in ", name_batch(culprit),
                                  ". None of them was used. Look at the data, and for an overflow in "
                                  "the forward pass."));
    }
  }
  if (was_left_out(results[rank()]) && options.on_bad_batch != BadBatchPolicy::kSilent) {
    TORCH_WARN(why_left_out(name_batch(rank()), results[rank()]));
  }
}

void Trainer::Impl::count(const std::vector<BatchResult>& results) {
  ++position.batches_seen;
  ++position.epoch.batches;
  bool finite = false;
  bool non_finite = false;
  for (const BatchResult& result : results) {
    if (was_left_out(result)) ++position.epoch.batches_left_out;
    if (result.loss) (is_non_finite(result) ? non_finite : finite) = true;
    if (result.status != BatchStatus::kUsed) continue;
    position.epoch_loss_sum += *result.loss * static_cast<double>(result.count);
    position.epoch_count += result.count;
  }
  if (finite) {
    position.non_finite_streak = 0;
  } else if (non_finite) {
    ++position.non_finite_streak;
  }
}

BatchResult Trainer::Impl::take_turn(const Batch* batch) {
  const std::vector<BatchResult> results = run_micro_batch(batch);
  std::vector<std::string> anomalies = {anomaly};
  if (team && std::ranges::count(results, BatchStatus::kAnomalous, &BatchResult::status) > 0) {
    anomalies = team->meetings().share(anomaly);
  }
  count(results);
  BatchResult result = results[rank()];
  if (++window.batches >= options.accumulate) result.step = close_window();

  reporter.batch(result, position.epoch);
  if (options.callbacks.on_batch) {
    if (team && batch != nullptr) no_rows = without_rows(*batch);
    options.callbacks.on_batch(batch != nullptr ? *batch : no_rows, result);
  }
  if (result.step) announce(*result.step);
  complain_about(results, anomalies);
  return result;
}

BatchResult Trainer::Impl::train_batch(const Batch& batch) {
  if (team) team->begin_batch(/*has_one=*/true);
  return take_turn(&batch);
}

void Trainer::Impl::finish_data() {
  while (team && team->begin_batch(/*has_one=*/false)) take_turn(nullptr);
}

Trainer::Trainer(torch::nn::Module& model, torch::optim::Optimizer& optimizer, LossFunction loss,
                 const TrainerOptions& options) {
  const auto build = [&] {
    impl_ = std::make_unique<Impl>(model, optimizer, std::move(loss), options);
    return internal::Note{};
  };
  if (!options.ranks) {
    build();
    return;
  }
  // An option that only one rank refuses has to stop the others too.
  options.ranks->meetings().together(internal::Call::kStart, build);
  impl_->team = std::make_unique<internal::Team>(model, optimizer, options, impl_->scaler.options());
}

Trainer::~Trainer() = default;
Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;

BatchResult Trainer::train_batch(const Batch& batch) { return impl_->train_batch(batch); }

void Trainer::finish_data() { impl_->finish_data(); }

std::optional<StepResult> Trainer::finish_window() {
  impl_->meet(internal::Call::kFinishWindow);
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
