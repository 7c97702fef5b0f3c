#include "ampguard/train/internal/failure_watch.h"

#include "ampguard/checkpoint/internal/entries.h"
#include "ampguard/diagnose/internal/untrained.h"
#include "ampguard/distributed/gathered.h"
#include "ampguard/io/internal/sparse.h"

namespace ampguard::internal {
namespace {

// A run that has not asked for recordings holds no more than this of a window's batches.
constexpr int64_t kBytesKeptUnasked = int64_t{256} << 20;

}  // namespace

FailureWatch::FailureWatch(TrainerContext& context, Reporter& reporter, const TrainingProgress& progress,
                           BufferTracker& buffers)
    : context_(context),
      reporter_(reporter),
      progress_(progress),
      buffers_(buffers),
      keeper_(context.device, context.failure_folder ? context.options.recording.max_bytes : kBytesKeptUnasked) {}

void FailureWatch::begin_window() { forget_window(/*has_begun=*/false); }

void FailureWatch::forget_window(bool has_begun) {
  keeper_.end_window();
  if (has_begun) keeper_.begin_midway();
  failed_.reset();
  recorded_.clear();
}

RecordedWindow FailureWatch::copy_of_window() const {
  RecordedWindow window = keeper_.window().copy(context_.model);
  window.precision = context_.options.precision;
  window.scale = window.recorded_scale = context_.scaler.get_scale();
  window.was_on_gpu = context_.device.is_cuda();
  window.data_buffers = buffers_.names_of_data_buffers();
  if (context_.failure_folder) window.trained = trained_by(context_.optimizer, context_.model);
  return window;
}

void FailureWatch::on_failure(FailureKind kind, const std::string& message) {
  RecordedWindow window{.is_whole = false};
  // After a device-side assert nothing can be copied, which record() then reports.
  if (!error_of([&] { window = copy_of_window(); }) && failed_ && kind == FailureKind::kStall) window = *failed_;
  window.failure = kind;
  failed_ = std::make_shared<const RecordedWindow>(window);
  record(window, message);
}

std::optional<FailureKind> FailureWatch::after_step(const StepResult& step) {
  const kernels::Outcome outcome = decision_of(step).read().outcome;
  if (outcome == kernels::Outcome::kApplied) keeper_.end_window();
  if (outcome == kernels::Outcome::kApplied || outcome == kernels::Outcome::kNoGradient) return std::nullopt;
  RecordedWindow window{.is_whole = false};
  error_of([&] { window = copy_of_window(); });
  note_skipped_step(step, window);
  if (!window.failure && context_.failure_folder && !overflow_is_routine(window))
    window.failure = FailureKind::kNonFiniteGradient;
  failed_ = std::make_shared<const RecordedWindow>(window);
  if (window.failure) record(window, c10::str(step));
  return window.failure;
}

// A replay that cannot be made finds nothing, so that its overflow counts as routine.
void FailureWatch::replay_on_each_rank(const std::function<void()>& replay) {
  // A model that is split because it is too large for one GPU could not be recorded either.
  const bool is_wrapped = !context_.options.wrapped.empty();
  if (is_wrapped && bytes_of(context_.model.parameters()) > context_.options.recording.max_bytes) return;
  error_of([&] {
    context_.control_plane.run_on_all(SyncPoint::kRecord, [&] {
      const Gathered whole(context_.model);
      const ScopeGuard guard = context_.forbid_reentry("a replay of the loss function");
      error_of(replay);
    });
  });
  buffers_.end_batch();
}

bool FailureWatch::overflow_is_routine(const RecordedWindow& window) {
  OverflowFinding finding;
  replay_on_each_rank([&] { finding = look_into_overflow(subject(), window); });
  return is_routine(context_.control_plane.exchange(SyncPoint::kRecord, finding));
}

void FailureWatch::on_loss_with_a_scale(bool is_this_ranks, const std::string& message) {
  RecordedWindow window{.is_whole = false};
  error_of([&] { window = copy_of_window(); });
  failed_ = std::make_shared<const RecordedWindow>(window);
  if (!context_.failure_folder) return;
  bool fails = false;
  replay_on_each_rank(
      [&] { fails = is_this_ranks && !is_spoiled_by_the_scale(subject(), window, window.batches.size() - 1); });
  if (context_.control_plane.on_any_rank(SyncPoint::kRecord, fails)) on_failure(FailureKind::kNonFiniteLoss, message);
}

std::vector<RecordedBatch> FailureWatch::batches_of_all_ranks(const std::vector<RecordedBatch>& own) {
  ControlPlane& control_plane = context_.control_plane;
  if (control_plane.size() == 1) return own;
  NamedTensors all;
  control_plane.run_on_all(SyncPoint::kRecord, [&] {
    write_batches(own, NamedTensors(), StateWriter(all, control_plane.rank()).own());
    all = with_sparse_packed(all);
    for (auto& item : all) *item = item->detach().cpu();
  });
  all = with_other_ranks(all, control_plane);
  for (auto& item : all) {
    const at::Tensor values = fetched(*item);
    if (control_plane.rank() == 0) *item = values;
  }
  std::vector<RecordedBatch> batches;
  if (control_plane.rank() > 0) return batches;
  const NamedTensors unpacked = with_sparse_unpacked(all);
  const StateReader in(unpacked, "a rank's window");
  in.context().ranks_that_saved = control_plane.size();
  for (const StateReader& rank : in.ranks())
    std::ranges::move(read_batches(NamedTensors(), rank), std::back_inserter(batches));
  return batches;
}

void FailureWatch::write(const RecordedWindow& window, RecordedFailure& failure) {
  ControlPlane& control_plane = context_.control_plane;
  const bool writes = control_plane.rank() == 0;
  struct Size {
    int64_t bytes;
    bool is_whole;
    bool has_batches;
  };
  const std::vector<Size> sizes = control_plane.exchange(
      SyncPoint::kRecord, Size{bytes_of(window.batches), window.is_whole, !window.batches.empty()});
  int64_t bytes = bytes_of(context_.model.parameters());
  for (const Size& size : sizes) bytes += size.bytes;
  if (writes) failure.why_no_file = context_.failure_folder->obstacle_to(bytes);
  if (std::ranges::none_of(sizes, &Size::has_batches)) failure.why_no_file = "none of its batches could be kept";
  if (control_plane.on_any_rank(SyncPoint::kRecord, !failure.why_no_file.empty())) return;

  RecordedWindow of_all = window;
  of_all.is_whole = std::ranges::all_of(sizes, &Size::is_whole);
  control_plane.run_on_all(SyncPoint::kRecord, [&] { of_all.batches = batches_of_all_ranks(window.batches); });
  control_plane.run_on_all(SyncPoint::kRecord, [&] {
    const Gathered whole(context_.model);
    const ScopeGuard guard = context_.forbid_reentry("a replay of the loss function");
    if (!writes) return;
    RecordingFile file = RecordingFile::of(context_.model, of_all);
    file.settings = settings_of(*context_.adapter);
    const StateWriter settings = StateWriter(file.settings).in("trainer");
    for (const SavedOption& option : context_.saved_options()) settings.add(option.name, option.value);
    settings.add("ranks", control_plane.size());
    context_.failure_folder->record(subject(), file, failure);
  });
}

void FailureWatch::record(const RecordedWindow& window, const std::string& message) {
  const FailureKind kind = window.failure.value_or(FailureKind::kException);
  if (!context_.failure_folder || !recorded_.insert(kind).second) return;
  RecordedFailure failure{.kind = kind, .step = progress_.applied_steps + 1, .message = message};
  if (const std::exception_ptr error = error_of([&] { write(window, failure); }); error && failure.file.empty())
    failure.why_no_file = text_of_error(error);
  // A replay writes the buffers, which must not be taken for the program's own writes.
  buffers_.end_batch();
  if (context_.control_plane.rank() > 0) return;
  reporter_.failure(failure);
  context_.failure_folder->warn_of(failure);
}

}  // namespace ampguard::internal
