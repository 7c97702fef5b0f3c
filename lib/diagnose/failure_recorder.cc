#include "ampguard/diagnose/failure_recorder.h"

#include <ATen/ops/stack.h>

#include "ampguard/amp/internal/evaluate.h"
#include "ampguard/core/internal/graph_capture.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/diagnose/internal/bare_step_watch.h"
#include "ampguard/diagnose/internal/failure_folder.h"
#include "ampguard/diagnose/internal/lent_state.h"
#include "ampguard/diagnose/internal/untrained.h"
#include "ampguard/diagnose/internal/window_keeper.h"

namespace ampguard {

namespace internal {

// The results of a forward pass are on their way to the host, and reading one waits only for that pass.
class UnreadPass {
 public:
  UnreadPass(int64_t batch, const at::Tensor& loss, const Tensors& were_finite)
      : batch_(batch),
        were_finite_(copy_of_flags(were_finite)),
        loss_(loss.is_cpu() ? loss.detach().clone() : loss.detach()) {}

  int64_t batch() const { return batch_; }
  double loss() const { return loss_.wait().item<double>(); }
  bool has_failed() const { return !is_finite(loss()) || (were_finite_ && !were_finite_->wait().all().item<bool>()); }

 private:
  static std::optional<HostCopy> copy_of_flags(Tensors flags) {
    for (at::Tensor& flag : flags) flag = flag.to(flags.front().device());
    return flags.empty() ? std::nullopt : std::optional<HostCopy>(at::stack(flags));
  }

  int64_t batch_;
  std::optional<HostCopy> were_finite_;  // Each BatchNorm has a flag for its statistics, which arrives before the loss.
  HostCopy loss_;  // The loop may go on to divide its loss in place, so this is a copy on the CPU too.
};

// A failed pass has to be read before its window's step, and a failed step before the next one, because a step that is
// applied overwrites the weights. By then backward or the next pass has been queued, so the GPU has work while the host
// reads.
struct LoopRecorder : StepObserver, std::enable_shared_from_this<LoopRecorder> {
  LoopRecorder(torch::nn::Module& trained, torch::optim::Optimizer& optimizer, LossFunction function,
               const std::filesystem::path& path, const FailureRecorderOptions& given)
      : model(trained),
        adapter(adapter_of(optimizer)),
        loss(std::move(function)),
        options(given),
        device(device_among(parameters_of(optimizer))),
        folder(path, given.recording),
        keeper(device, given.recording.max_bytes) {
    if (!adapter->is_fused()) bare_steps.emplace(optimizer, device);
  }

  void begin_batch(const Batch& batch) {
    refuse_capture(device, "a FailureGuard", "A graph's replays run no guard, so record a loop that is not captured.");
    drop_latest_if_left_out();
    read_what_is_due();
    if (bare_steps && bare_steps->mark()) {
      has_seen_a_bare_step = true;
      ++options.applied_steps;
      end_window();
    }
    keeper.begin_batch(batch, BufferSnapshot(model));
    random.emplace(device).list_draws_afresh();
    is_in_window = true;
    has_run_backward = false;
  }

  at::Tensor run_forward(const Batch& batch) {
    const StatisticsWatch statistics;
    std::optional<Loss> result;
    try {
      result = call_loss_function(loss, batch, device, options.precision);
    } catch (...) {
      error = text_of_error(std::current_exception());
      throw;
    }
    if (!result) return {};
    keeper.latest().weight = result->weight();
    keeper.latest().was_used = true;
    unread_passes.emplace_back(keeper.batches_seen(), result->mean, statistics.were_finite());
    if (result->mean.grad_fn()) {
      node_of(result->mean).before([self = weak_from_this()] {
        const std::shared_ptr<LoopRecorder> alive = self.lock();
        if (!alive) return;
        alive->has_run_backward = true;
        if (alive->bare_steps) at_end_of_backward([alive] { or_warn([&] { alive->save_weights_if_failed(); }); });
      });
    }
    return result->mean;
  }

  void end_batch(bool has_thrown) {
    note_draws();
    random.reset();
    if (has_thrown && is_in_window) {
      read_passes();
      record(keeper.window(), FailureKind::kException, error.empty() ? "an exception has ended the guard" : error);
      keeper.drop_latest();
      has_recorded = has_recorded && !keeper.window().batches.empty();
      is_in_window = false;
    }
    error.clear();
    // Backward may yet follow the guard, and a replay must not come between a forward pass and its backward.
    if (has_run_backward || has_thrown) read_what_is_due();
  }

  void read_what_is_due() {
    if (device.is_cpu() || bare_steps) read_passes();
    if (device.is_cpu()) read_last_step();
    if (weights_before) read_bare_failure();
  }

  // A pass that has had no backward was left out by the loop, which has therefore waited for its loss already.
  void drop_latest_if_left_out() {
    if (!is_in_window || has_run_backward) return;
    keeper.latest().was_used = false;
    read_passes();
    keeper.drop_latest();
    has_recorded = has_recorded && !keeper.window().batches.empty();
    is_in_window = false;
  }

  void before_step() override {
    bare_steps.reset();
    weights_before.reset();
    note_draws();
    drop_latest_if_left_out();
    read_last_step();
    read_passes();
  }

  void after_step(const SharedDecision& decision) override {
    last_step.emplace(Step{.decision = decision, .was_recorded = has_recorded, .window = end_window()});
    decision->prefetch();
  }

  // The window's generators are noted before its step, and again when the guard ends.
  void note_draws() {
    if (random && is_in_window) keeper.note_draws(random->start(), *random);
  }

  WindowKeeper::Window end_window() {
    is_in_window = has_recorded = false;
    return keeper.end_window();
  }

  void read_passes() {
    for (const UnreadPass& pass : std::exchange(unread_passes, {})) {
      const double value = pass.loss();
      const std::optional<size_t> place = keeper.place_of(pass.batch());
      if (!place) continue;
      keeper.at(*place).loss = value;
      if (!is_finite(value)) {
        if (has_recorded || is_spoiled_by_the_scale(subject(), copy_of(keeper.window()), *place)) continue;
        record(keeper.window(), FailureKind::kNonFiniteLoss, c10::str("its loss is ", value));
      } else if (pass.has_failed()) {
        record(keeper.window(), FailureKind::kNonFiniteStatistics, "it overflows BatchNorm's running statistics");
      }
    }
  }

  void read_last_step() {
    const std::optional<Step> last = std::exchange(last_step, std::nullopt);
    if (!last) return;
    const StepResult step(last->decision);
    scale = step.scale();
    if (step.non_finite_elements() == 0) {
      options.applied_steps += step.applied() ? 1 : 0;
    } else if ((!last->was_recorded || step.stalled()) && !last->window.batches.empty()) {
      RecordedWindow window = copy_of(last->window);
      note_skipped_step(step, window);
      if (!window.failure) {
        // The loop may have weighted its loss, so an overflow that does not recur is routine too.
        if (!look_into_overflow(subject(), window).fails_at_scale_1) return;
        window.failure = FailureKind::kNonFiniteGradient;
      }
      write(RecordingFile::of(model, window), c10::str(step));
    }
  }

  // This runs inside autograd's engine, so it only saves the weights, and leaves the rest to the guard's end.
  void save_weights_if_failed() {
    if (is_replaying() || !bare_steps || weights_before || has_recorded) return;
    has_bad_gradients = bare_steps->has_non_finite_gradient();
    if (!has_bad_gradients && std::ranges::none_of(unread_passes, &UnreadPass::has_failed)) return;
    NamedTensors copies = model.named_parameters();
    for (auto& item : copies) *item = item->detach().to(at::device(at::kCPU), /*non_blocking=*/false, /*copy=*/true);
    weights_before = copies;
  }

  void read_bare_failure() {
    // Until the first step, an fp16 loop may yet turn out to have a scaler, whose gradients have only overflowed.
    if (bare_steps && has_bad_gradients &&
        (options.precision != at::kHalf || has_seen_a_bare_step || bare_steps->has_stepped()))
      record(keeper.window(), FailureKind::kNonFiniteGradient, "its gradients are not finite");
    weights_before.reset();
  }

  ReplaySubject subject() const { return {.model = model, .loss = loss, .is_alone = true}; }

  RecordedWindow copy_of(const WindowKeeper::Window& kept) const {
    RecordedWindow window = kept.copy(model);
    window.precision = options.precision;
    window.scale = window.recorded_scale = scale;
    window.was_on_gpu = device.is_cuda();
    window.trained = trained_by(adapter->optimizer(), model);
    return window;
  }

  // A window is recorded once, for the first thing that has failed in it, and for an exception.
  void record(const WindowKeeper::Window& kept, FailureKind kind, const std::string& message) {
    if (std::exchange(has_recorded, true) && kind != FailureKind::kException) return;
    read_last_step();
    RecordedWindow window = copy_of(kept);
    window.failure = kind;
    RecordingFile file = RecordingFile::of(model, window);
    if (!weights_before) return write(file, message);
    file.parameters = *weights_before;
    const LentState lent(model, file, /*changed=*/{});
    write(file, message);
  }

  void write(RecordingFile file, const std::string& message) {
    RecordedFailure failure{.kind = file.window.failure.value_or(FailureKind::kException),
                            .step = options.applied_steps + 1,
                            .message = message};
    file.settings = settings_of(*adapter);
    folder.record(subject(), file, failure);
    if (!failure.file.empty()) files.push_back(failure.file);
    folder.warn_of(failure);
  }

  struct Step {
    SharedDecision decision;
    bool was_recorded = false;
    WindowKeeper::Window window;
  };

  torch::nn::Module& model;
  std::shared_ptr<OptimizerAdapter> adapter;
  LossFunction loss;
  FailureRecorderOptions options;
  at::Device device;
  FailureFolder folder;
  WindowKeeper keeper;
  std::vector<std::filesystem::path> files;

  std::optional<RandomScope> random;  // This is set while a guard is open.
  bool is_in_window = false;          // The latest guard's batch is in the open window.
  bool has_recorded = false;
  std::atomic<bool> has_run_backward = false;
  std::string error;
  double scale = 1;
  std::vector<UnreadPass> unread_passes;
  std::optional<Step> last_step;

  std::optional<BareStepWatch> bare_steps;  // A torch::optim optimizer has this until a scaler has stepped it.
  bool has_seen_a_bare_step = false;
  bool has_bad_gradients = false;
  std::optional<NamedTensors> weights_before;
};

}  // namespace internal

struct FailureRecorder::Impl final : internal::LoopRecorder {
  using LoopRecorder::LoopRecorder;
};

FailureRecorder::FailureRecorder(ModuleRef model, torch::optim::Optimizer& optimizer, LossFunction loss,
                                 const std::filesystem::path& folder, const FailureRecorderOptions& options)
    : impl_(std::make_shared<Impl>(*model, optimizer, std::move(loss), folder, options)) {
  TORCH_CHECK_VALUE(impl_->loss, "ampguard: the FailureRecorder's loss function is empty");
  AMPGUARD_CHECK_OPTION(options.precision == at::kFloat || internal::is_narrow(options.precision), "precision",
                        options.precision, "Half, BFloat16 or Float");
  internal::check_at_least("applied_steps", options.applied_steps, 0);
  TORCH_CHECK_VALUE(impl_->adapter->step_observer().expired(),
                    "ampguard: this optimizer already has a FailureRecorder");
  impl_->adapter->step_observer() = impl_;
  impl_->folder.warn_unless_writable(*model);
}

FailureRecorder::~FailureRecorder() {
  internal::or_warn([this] { files(); });
}

const std::vector<std::filesystem::path>& FailureRecorder::files() {
  impl_->read_last_step();
  impl_->read_passes();
  impl_->read_what_is_due();
  return impl_->files;
}

FailureGuard::FailureGuard(FailureRecorder& recorder, const Batch& batch) : recorder_(*recorder.impl_), batch_(batch) {
  TORCH_CHECK(!recorder_.random, "ampguard: this FailureRecorder has an open FailureGuard. Give each its own scope.");
  recorder_.begin_batch(batch);
}

FailureGuard::~FailureGuard() {
  internal::or_warn([this] { recorder_.end_batch(std::uncaught_exceptions() > exceptions_at_start_); });
  recorder_.random.reset();
}

at::Tensor FailureGuard::loss() {
  TORCH_CHECK(!std::exchange(has_run_, true), "ampguard: a FailureGuard's loss() can be called once");
  return recorder_.run_forward(batch_);
}

}  // namespace ampguard
