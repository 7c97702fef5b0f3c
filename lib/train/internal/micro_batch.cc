#include "ampguard/train/internal/micro_batch.h"

#include "ampguard/amp/internal/anomaly_mode.h"
#include "ampguard/diagnose/internal/anomaly.h"
#include "ampguard/script/internal/script_watch.h"
#include "kernels/ieee.h"

namespace ampguard::internal {
namespace {

void refuse_fp16() {
  TORCH_CHECK(
      !ThisPass::has_fp16(),
      "ampguard: the loss came through fp16 with no loss scale, where gradients below 3e-8 become zero. Set the "
      "Trainer's option `scaler` to GradScalerOptions{}, or to {.enabled = false} to train with no scale all the "
      "same.");
}

}  // namespace

Batch copy_of(const Batch& batch) {
  Batch copy;
  for (const at::Tensor& tensor : batch) copy.push_back(tensor.defined() ? tensor.detach().clone() : tensor);
  return copy;
}

void run_backward(Run& run, const Loss& loss, bool watched, const at::Tensor& witness) {
  TORCH_CHECK(loss.mean.requires_grad(),
              "ampguard: the loss has no graph, so nothing can be trained on it. It depends on no parameter "
              "that requires a gradient, or was computed under a NoGradGuard. Return no loss to leave a batch out.");
  run.peers->before_backward(loss, /*undecided=*/watched, witness);
  // On the mean, and weighted afterwards: backward on a sum over many tokens would overflow fp16.
  const at::Tensor scaled = run.loss_scale->times(loss.mean);
  if (!run.options.scaler && !run.loss_scale->options().enabled) node_of(scaled).before(refuse_fp16);
  scaled.backward({}, /*retain_graph=*/watched);
}

void prepare_step(Run& run) {
  run.averages.follow_optimizer();
  if (run.follows_the_schedule()) run.schedule.follow_groups();
}

MicroBatch::MicroBatch(Run& run, const Batch* batch)
    : run_(run),
      batch_(batch),
      kept_(batch != nullptr && (run.options.retry_overflow || run.random.has_given_back()) ? copy_of(*batch)
                                                                                            : Batch()),
      parameters_(parameters_of(run.optimizer)),
      traces_(run.model, run.device),
      drawn_from_(traces_.random),
      closes_window_(run.window.batches + 1 >= run.options.accumulate),
      is_watched_(run.options.detect_anomaly || libtorch_checks_for_nan()) {}

// On the CPU it would gain nothing.
bool MicroBatch::can_run_ahead(const Loss& loss) const {
  return run_.device.is_cuda() && loss.mean.device() == run_.device && closes_window_ && !is_watched_ &&
         !run_.options.callbacks.veto && run_.peers->can_run_ahead();
}

Fate MicroBatch::judged(Fate fate) const {
  fate.is_presumed = false;
  fate.loss = check_->loss();
  fate.status = check_->passes() ? BatchStatus::kUsed : BatchStatus::kNonFiniteStatistics;
  if (!is_finite(fate.loss)) {
    fate.status = BatchStatus::kNonFiniteLoss;
    // As a gradient penalty does, for its inner gradient.
    fate.spoiled_by_scale = used_the_scale_ && run_.loss_scale->can_back_off();
  }
  return fate;
}

Fate MicroBatch::attempt(const Batch& batch, bool may_run_ahead) {
  Fate fate{.rows = rows_of(batch)};
  const auto ends_as = [&](BatchStatus status) {
    fate.status = status;
    if (fate.is_used()) run_.peers->keep_gradients(fate.weight);
    return fate;
  };
  const int64_t calls_of_scale = run_.loss_scale->losses_scaled();
  std::optional<Loss> loss;
  if (run_.has_checked_scripts) {
    loss = run_.evaluate(batch);
  } else {
    refuse_bare_scripts(parameters_, [&] { loss = run_.evaluate(batch); });
    run_.has_checked_scripts = loss.has_value();
  }
  if (!loss) return fate;
  used_the_scale_ = run_.loss_scale->losses_scaled() > calls_of_scale;
  check_.emplace(loss->mean, run_.model, traces_.buffers);
  fate.count = loss->count;
  fate.weight = loss->weight();

  // An error in the backward pass of a batch that is left out does not count.
  std::exception_ptr backward_error;
  if (may_run_ahead && can_run_ahead(*loss)) {
    outside_.emplace(loss->mean, parameters_);
    backward_error = error_of([&] { run_backward(run_, *loss, /*watched=*/false, check_->witness()); });
    fate.is_presumed = !backward_error;
    if (fate.is_presumed) return ends_as(BatchStatus::kUsed);
  }
  fate = judged(fate);
  if (!fate.is_used()) return fate;
  if (backward_error) std::rethrow_exception(backward_error);
  if (run_.options.callbacks.veto && run_.options.callbacks.veto(batch, fate.loss))
    return ends_as(BatchStatus::kVetoed);

  run_backward(run_, *loss, is_watched_);
  outcome_.anomaly = is_watched_ ? find_anomaly(loss->mean, parameters_of(run_.optimizer)) : "";
  return ends_as(outcome_.anomaly.empty() ? BatchStatus::kUsed : BatchStatus::kAnomalous);
}

void MicroBatch::drop() {
  run_.peers->drop_gradients();
  if (const auto outside = std::exchange(outside_, std::nullopt)) outside->restore();
  traces_.buffers.restore();
}

// One that is not used is tried again if the random numbers may be at fault, and otherwise leaves no trace.
Fate MicroBatch::concluded(Fate fate) {
  const auto fresh = fate.is_left_out() ? run_.random.past_returned_numbers(traces_.random) : std::nullopt;
  if (fresh) {
    drop();
    (drawn_from_ = *fresh).restore();
    fate = attempt(copy_of(kept_), /*may_run_ahead=*/false);
  }
  if (fate.is_used()) return fate;
  drop();
  if (run_.options.give_back_random_numbers) run_.random.give_back(traces_.random);
  return fate;
}

Fates MicroBatch::pass(const std::function<Fate()>& work) {
  return run_.peers->pass(Call::kBatch, work, closes_window_ ? &run_.window : nullptr);
}

void MicroBatch::add_to(Window& window, const Fate& mine) {
  run_.peers->add_pieces_to(window);
  if (mine.is_used()) run_.peers->add_to(window, mine.weight, closes_window_);
}

StepAhead MicroBatch::queue_step(const Fate& mine) {
  const Window& open = run_.window;
  Window closing;
  std::tie(closing.batches, closing.total_count, closing.sums, closing.buffers_at_start) =
      std::tie(open.batches, open.total_count, open.sums, open.buffers_at_start);
  if (mine.is_used() && !closing.buffers_at_start) closing.buffers_at_start = traces_.buffers;
  closing.only_if_finite = run_.peers->joint_witness(mine.is_presumed ? check_->witness() : at::Tensor());
  add_to(closing, mine);
  StepAhead step;
  step.error = error_of([&] {
    const OnExit guard = run_.inside(kInStep);
    step.result = run_.peers->step(closing);
  });
  return step;
}

// Takes the window's step as though the presumed fates held, and finds out whether they do.
Fates MicroBatch::settle(const Fates& presumed) {
  const Fate& mine = presumed[run_.meetings.rank()];
  parameters_ = parameters_of(run_.optimizer);  // the loss function may have added a group
  Tensors gradients;
  for (const at::Tensor& parameter : parameters_) gradients.push_back(parameter.grad());
  const auto call_off = [&] {
    run_.loss_scale->abandon();
    for (size_t index = 0; index < parameters_.size(); ++index) parameters_[index].mutable_grad() = gradients[index];
  };
  OnExit on_error(call_off);
  std::optional<StepAhead> step;
  // What throws here does so again when the window closes.
  if (!error_of([&] { run_.meetings.together(Call::kStep, [&] { prepare_step(run_); }); })) step = queue_step(mine);
  if (step && step->result) step->result->stalled();  // the wait
  run_.peers->confirm_weights();
  Fates fates = run_.meetings.meet(Call::kBatch, mine.is_presumed ? judged(mine) : mine);
  on_error.release();
  if (step && std::ranges::equal(fates, presumed, {}, &Fate::status, &Fate::status)) {
    outcome_.step = step;
    return fates;
  }

  call_off();
  fates = pass([&, mine_now = fates[run_.meetings.rank()]] {
    if (mine_now.is_used()) run_.peers->keep_gradients(mine_now.weight);
    return mine.is_presumed ? concluded(mine_now) : mine_now;
  });
  if (step && step->result && run_.window.batches == 0 && std::ranges::none_of(fates, &Fate::is_used)) {
    run_.peers->abandon_sending();
    outcome_.step = StepAhead{.result = step->result, .error = nullptr, .was_called_off = true};
  }
  return fates;
}

MicroBatch::Outcome MicroBatch::take() {
  clear_gradients(parameters_);
  run_.peers->forget_pieces();
  OnExit on_error([&, random = run_.random] {
    run_.peers->abandon_sending();
    clear_gradients(parameters_);
    traces_.restore();
    run_.random = random;
    if (outside_) outside_->restore();
  });
  const OnExit quiet = quieten_anomalies();
  Fates fates = pass([&] {
    return concluded(batch_ != nullptr ? attempt(*batch_, /*may_run_ahead=*/true)
                                       : Fate{.status = BatchStatus::kNoData});
  });
  if (std::ranges::any_of(fates, &Fate::is_presumed)) fates = settle(fates);
  run_.peers->confirm_weights();

  Window& window = run_.window;
  const Fate& mine = fates[run_.meetings.rank()];
  if (!outcome_.step) add_to(window, mine);
  run_.peers->forget_pieces();
  if (mine.is_used()) {
    if (!window.buffers_at_start) window.buffers_at_start = traces_.buffers;
    if (run_.options.retry_overflow) window.kept.push_back({kept_, drawn_from_});
    run_.random.keep();
  }
  on_error.release();
  outcome_.fates = fates;
  return outcome_;
}

MicroBatch::Outcome MicroBatch::take(Run& run, const Batch* batch) {
  run.random.go_on_from_here();
  const OnExit guard = run.inside(kInLoss);
  return MicroBatch(run, batch).take();
}

}  // namespace ampguard::internal
