#include "ampguard/diagnose/recording.h"

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/diagnose/internal/lent_state.h"
#include "ampguard/diagnose/internal/shrinker.h"
#include "ampguard/io/internal/weight_matching.h"

namespace ampguard {
namespace internal {
namespace {

RecordedWindow with_options(RecordedWindow window, const LossFunction& loss, const ReplayOptions& options) {
  TORCH_CHECK_VALUE(loss, "ampguard: the loss function for a replay is empty");
  window.precision = options.precision.value_or(window.precision);
  AMPGUARD_CHECK_OPTION(window.precision == at::kFloat || is_narrow(window.precision), "precision", window.precision,
                        "Half, BFloat16 or Float");
  // A recipe that has left fp16 has left its loss scale too.
  const bool is_unscaled = options.precision && *options.precision != at::kHalf;
  window.scale = options.scale.value_or(is_unscaled ? 1 : window.scale);
  check_positive("scale", window.scale);
  const auto is_changed = [&](const std::string& name) { return is_under(name, options.changed); };
  std::erase_if(window.trained.not_in_optimizer, is_changed);
  std::erase_if(window.trained.at_zero_rate, is_changed);
  for (std::vector<RecordedBatch>* batches : {&window.batches, &window.spare}) {
    for (RecordedBatch& batch : *batches) {
      if (!batch.buffers) continue;
      for (const std::string& name : batch.buffers->keys()) {
        if (is_changed(name)) batch.buffers->erase(name);
      }
    }
  }
  return window;
}

Examination examine_file(const RecordingFile& file, torch::nn::Module& model, const LossFunction& loss,
                         const ReplayOptions& options, Scrutiny scrutiny) {
  RecordedWindow window = with_options(file.window, loss, options);
  const LentState lent(model, file, options.changed);
  const ReplaySubject subject{.model = model, .loss = loss};
  Examination found = examine(subject, window, scrutiny);
  if (window.spare.empty()) return found;
  window.batches = window.spare;
  Examination of_spare = examine(subject, window, scrutiny);
  return of_spare.result.failure.has_value() == found.result.failure.has_value() ? found : of_spare;
}

}  // namespace
}  // namespace internal

Recording::Recording(const std::filesystem::path& path)
    : file_(std::make_shared<const internal::RecordingFile>(internal::RecordingFile::read(path))) {}

FailureKind Recording::failure() const { return file_->window.failure.value_or(FailureKind::kStall); }
const std::string& Recording::message() const { return file_->message; }
int64_t Recording::step() const { return file_->step; }
double Recording::scale() const { return file_->window.scale; }

std::vector<Batch> Recording::batches() const {
  std::vector<Batch> batches;
  for (const internal::RecordedBatch& recorded : file_->window.batches) {
    Batch& batch = batches.emplace_back(recorded.tensors);
    for (at::Tensor& tensor : batch) tensor = tensor.defined() ? tensor.detach().clone() : tensor;
  }
  return batches;
}

ReplayResult Recording::replay(ModuleRef model, const LossFunction& loss, const ReplayOptions& options) const {
  return internal::examine_file(*file_, *model, loss, options, internal::Scrutiny::kReplay).result;
}

Diagnosis Recording::explain(ModuleRef model, const LossFunction& loss, const ReplayOptions& options) const {
  return internal::examine_file(*file_, *model, loss, options, internal::Scrutiny::kExplain).diagnosis;
}

Recording Recording::shrink(ModuleRef model, const LossFunction& loss, const ReplayOptions& options) const {
  using namespace internal;
  const ReplaySubject subject{.model = *model, .loss = loss};
  const LentState lent(*model, *file_, options.changed);
  RecordedWindow window = with_options(file_->shrunk.value_or(file_->window), loss, options);
  Examination failed = examine(subject, window, Scrutiny::kExplain);
  if (!failed.result.failure && file_->shrunk) {
    window = with_options(file_->window, loss, options);
    failed = examine(subject, window, Scrutiny::kExplain);
  }
  TORCH_CHECK(failed.result.failure, "ampguard: shrink() needs a window that fails. ", failed.diagnosis.text);

  const auto file = std::make_shared<RecordingFile>(*file_);
  file->window = shrink_window(subject, window, failed);
  file->explanation = failed.diagnosis.text;
  file->shrunk.reset();
  Recording shrunk = *this;
  shrunk.file_ = file;
  return shrunk;
}

void Recording::save(const std::filesystem::path& path) const { file_->write(path); }

bool is_replaying() { return internal::ReplayMode::current() != nullptr; }

}  // namespace ampguard
