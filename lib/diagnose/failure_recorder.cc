#include "ampguard/diagnose/failure_recorder.h"

#include <ATen/ops/stack.h>

#include "ampguard/amp/internal/evaluate.h"
#include "ampguard/core/internal/graph_capture.h"
#include "ampguard/core/internal/multi_tensor.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/diagnose/internal/failure_folder.h"
#include "ampguard/diagnose/internal/lent_state.h"
#include "ampguard/diagnose/internal/untrained.h"
#include "ampguard/diagnose/internal/window_keeper.h"

namespace ampguard {

using namespace internal;

// A failed pass has to be read before its window's step, and a failed step before the next one, because a step that is
// applied overwrites the weights. By then backward or the next pass has been queued, so the GPU has work while the host
// reads.
struct FailureRecorder::Impl final : StepObserver, std::enable_shared_from_this<Impl> {
  Impl(torch::nn::Module& trained, torch::optim::Optimizer& optimizer, LossFunction function,
       const std::filesystem::path& path, const FailureRecorderOptions& given)
      : model(trained),
        adapter(adapter_of(optimizer)),
        loss(std::move(function)),
        options(given),
        device(device_among(parameters_of(optimizer))),
        folder(path, given.recording),
        keeper(device, given.recording.max_bytes) {}

  void begin_batch(const Batch& batch) {
    refuse_capture(device, "a FailureGuard", "A graph's replays run no guard, so record a loop that is not captured.");
    if (is_stepped_unseen() && versions_of_weights() != versions) {
      // The weights of a failed pass are gone after such a step, so that pass has been read as its backward ended.
      ++options.applied_steps;
      end_window();
    }
    keeper.begin_batch(batch, BufferSnapshot(model));
    random.emplace(device).list_draws_afresh();
    is_in_window = true;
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
    Tensors numbers = {result->mean.detach().reshape({}).to(device, at::kDouble)};
    for (const at::Tensor& flag : statistics.were_finite()) numbers.push_back(flag.to(device, at::kDouble));
    unread_passes.emplace_back(keeper.batches_seen(), at::stack(numbers));
    if (is_stepped_unseen() && result->mean.grad_fn()) {
      node_of(result->mean).before([self = weak_from_this()] {
        at_end_of_backward([self] {
          if (const std::shared_ptr<Impl> alive = self.lock()) alive->check_gradients();
        });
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
    }
    error.clear();
    // A loop that never steps, because it leaves out each batch, has its passes read here.
    if (device.is_cpu() || has_thrown || weights_before || unread_passes.size() > 1) read_passes();
    if (device.is_cpu() || has_thrown) read_last_step();
    if (weights_before) read_unseen_failure();
  }

  void before_step() override {
    sees_steps = true;
    weights_before.reset();
    note_draws();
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
    versions.clear();
    return keeper.end_window();
  }

  void read_passes() {
    for (const auto& [number, copy] : std::exchange(unread_passes, {})) {
      const at::Tensor numbers = copy.wait();
      const auto value = numbers[0].item<double>();
      if (RecordedBatch* batch = keeper.find(number)) batch->loss = value;
      if (!is_finite(value)) {
        record(keeper.window(), FailureKind::kNonFiniteLoss, c10::str("its loss is ", value));
      } else if (!numbers.slice(0, 1).all().item<bool>()) {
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
        std::vector<OverflowFinding> finding(1);
        error_of([&] { finding[0] = look_into_overflow(subject(), window); });
        if (is_routine(finding)) return;
        window.failure = FailureKind::kNonFiniteGradient;
      }
      write(RecordingFile::of(model, window), c10::str(step));
    }
  }

  // A torch::optim optimizer's own step() cannot be seen coming, and applies whatever it is given.
  bool is_stepped_unseen() const { return !adapter->is_fused() && !sees_steps; }

  std::vector<int64_t> versions_of_weights() const {
    std::vector<int64_t> now;
    if (versions.empty()) return now;
    for (const at::Tensor& parameter : parameters_of(adapter->optimizer())) now.push_back(version_of(parameter));
    return now;
  }

  // This runs inside autograd's engine, so it only saves the weights, and leaves the rest to the guard's end.
  void check_gradients() {
    if (is_replaying()) return;
    const Tensors parameters = parameters_of(adapter->optimizer());
    versions.clear();
    MultiTensorReduce multi_reduce(device);
    for (const at::Tensor& parameter : parameters) {
      versions.push_back(version_of(parameter));
      multi_reduce.non_finite(parameter.grad());
    }
    has_bad_gradients = multi_reduce.launch().any().item<bool>();
    const auto has_failed = [](const auto& pass) {
      const at::Tensor numbers = pass.second.wait();
      return !all_finite(numbers) || !numbers.slice(0, 1).all().template item<bool>();
    };
    if (weights_before || has_recorded || (!has_bad_gradients && std::ranges::none_of(unread_passes, has_failed)))
      return;
    if (!folder.obstacle_to(bytes_of(model.parameters())).empty()) return;
    NamedTensors copies = model.named_parameters();
    for (auto& item : copies) *item = item->detach().to(at::device(at::kCPU), /*non_blocking=*/false, /*copy=*/true);
    weights_before = copies;
  }

  void read_unseen_failure() {
    // With a scaler, the gradients may only have overflowed, which its step will tell.
    const bool has_stepped = versions_of_weights() != versions;
    if (has_bad_gradients && (has_stepped || options.precision != at::kHalf))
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
    std::optional<LentState> lent;
    if (weights_before) {
      file.parameters = *weights_before;
      lent.emplace(model, file, std::vector<std::string>());
    }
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
  bool is_in_window = false;          // The latest guard's window has not been stepped.
  bool has_recorded = false;
  std::string error;
  double scale = 1;
  std::vector<std::pair<int64_t, HostCopy>> unread_passes;  // Each has a batch's number, its loss and its flags.
  std::optional<Step> last_step;

  bool sees_steps = false;
  std::vector<int64_t> versions;  // The weights had these versions when the window's latest backward pass ended.
  bool has_bad_gradients = false;
  std::optional<NamedTensors> weights_before;
};

FailureRecorder::FailureRecorder(ModuleRef model, torch::optim::Optimizer& optimizer, LossFunction loss,
                                 const std::filesystem::path& folder, const FailureRecorderOptions& options)
    : impl_(std::make_shared<Impl>(*model, optimizer, std::move(loss), folder, options)) {
  TORCH_CHECK_VALUE(impl_->loss, "ampguard: the FailureRecorder's loss function is empty");
  AMPGUARD_CHECK_OPTION(options.precision == at::kFloat || is_narrow(options.precision), "precision", options.precision,
                        "Half, BFloat16 or Float");
  check_at_least("applied_steps", options.applied_steps, 0);
  TORCH_CHECK_VALUE(impl_->adapter->step_observer().expired(),
                    "ampguard: this optimizer already has a FailureRecorder");
  impl_->adapter->step_observer() = impl_;
  impl_->folder.warn_unless_writable();
}

FailureRecorder::~FailureRecorder() {
  or_warn([this] { files(); });
}

const std::vector<std::filesystem::path>& FailureRecorder::files() {
  impl_->read_last_step();
  impl_->read_passes();
  return impl_->files;
}

FailureGuard::FailureGuard(FailureRecorder& recorder, const Batch& batch) : recorder_(*recorder.impl_), batch_(batch) {
  TORCH_CHECK(!recorder_.random, "ampguard: this FailureRecorder has an open FailureGuard. Give each its own scope.");
  recorder_.begin_batch(batch);
}

FailureGuard::~FailureGuard() {
  or_warn([this] { recorder_.end_batch(std::uncaught_exceptions() > exceptions_at_start_); });
  recorder_.random.reset();
}

at::Tensor FailureGuard::loss() {
  TORCH_CHECK(!std::exchange(has_run_, true), "ampguard: a FailureGuard's loss() can be called once");
  return recorder_.run_forward(batch_);
}

}  // namespace ampguard
