#include "ampguard/diagnose/internal/window_keeper.h"

#include "ampguard/core/internal/multi_tensor.h"
#include "ampguard/diagnose/internal/recording_file.h"

namespace ampguard::internal {
namespace {

// A loader that fills a ring of up to this many buffers is found out before any batch is only referred to.
constexpr int64_t kWatchedBatches = 16;

// Memory that LibTorch cannot resize is not its own, as after from_blob(), and may be freed while a tensor refers to
// it.
bool can_be_referred_to(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.has_storage() && tensor.storage().resizable() &&
         !tensor.is_inference();
}

}  // namespace

void WindowKeeper::watch_for_reuse(const Batch& batch) {
  std::vector<Seen> now;
  for (const at::Tensor& tensor : batch) {
    if (tensor.defined() && can_be_referred_to(tensor)) {
      now.push_back({.memory = weak_memory_of(tensor),
                     .tensor = WeakTensor(tensor),
                     .offset = tensor.storage_offset(),
                     .version = version_of(tensor)});
    }
  }
  for (const std::vector<Seen>& earlier : recent_) {
    for (const Seen& seen : earlier) {
      const auto is_again = [&](const Seen& each) { return each.memory == seen.memory && each.offset == seen.offset; };
      always_copies_ = always_copies_ || std::ranges::any_of(now, is_again);
    }
  }
  recent_.push_back(std::move(now));
  if (std::ssize(recent_) > kWatchedBatches) recent_.pop_front();
}

void WindowKeeper::begin_batch(const Batch& batch, const BufferSnapshot& buffers) {
  if (!always_copies_) watch_for_reuse(batch);
  const bool copies = ++batches_seen_ <= kWatchedBatches || always_copies_;
  Window::Kept kept{.recorded = {.tensors = batch}, .buffers = buffers, .number = batches_seen_};
  MultiTensorApply multi_apply;
  for (at::Tensor& tensor : kept.recorded.tensors) {
    kept.recorded.is_on_device.push_back(tensor.defined() && tensor.is_cuda() == device_.is_cuda());
    kept.versions.emplace_back();
    if (!tensor.defined()) continue;
    const bool requires_grad = tensor.requires_grad();
    if (copies || !can_be_referred_to(tensor)) {
      tensor = multi_apply.clone(tensor.detach());
    } else {
      // The alias shares the version, and keeps no graph alive.
      tensor = tensor.detach();
      kept.versions.back() = version_of(tensor);
    }
    if (requires_grad) tensor.requires_grad_();
  }
  multi_apply.launch();
  kept.bytes = bytes_of(kept.recorded.tensors);

  // The buffers of a batch in the middle follow from those before it, and may be large.
  std::deque<Window::Kept>& batches = open_.batches;
  if (batches.size() > 1) batches.back().buffers.reset();
  batches.push_back(std::move(kept));
  int64_t bytes = 0;
  for (const Window::Kept& each : batches) bytes += each.bytes;
  for (; bytes > max_bytes_ && batches.size() > 1; batches.pop_front()) {
    bytes -= batches.front().bytes;
    if (!batches[1].buffers) batches[1].buffers = batches.front().buffers;
    open_.is_whole = false;
  }
}

void WindowKeeper::note_draws(const RandomSnapshot& drawn_from, const RandomScope& scope) {
  RecordedBatch& batch = latest();
  batch.generators = drawn_from.saved();
  if (device_.is_cuda()) std::swap(batch.generators.at(1), batch.generators.at(1 + device_.index()));
  batch.drawn_from = scope.states_drawn_from();
  // The loss function has run by now, and the caller's tensors are still alive.
  if (always_copies_ || recent_.empty()) return;
  always_copies_ = std::ranges::any_of(recent_.back(), [](const Seen& seen) {
    const at::Tensor tensor = seen.tensor.lock();
    return tensor.defined() && version_of(tensor) != seen.version;
  });
}

std::optional<size_t> WindowKeeper::place_of(int64_t number) const {
  const auto found = std::ranges::find(open_.batches, number, &Window::Kept::number);
  return found != open_.batches.end() ? std::optional<size_t>(found - open_.batches.begin()) : std::nullopt;
}

void WindowKeeper::drop_latest() {
  if (!open_.batches.empty()) open_.batches.pop_back();
}

RecordedWindow WindowKeeper::Window::copy(const torch::nn::Module& model) const {
  RecordedWindow window{.is_whole = is_whole};
  const std::vector<std::string> names = model.named_buffers().keys();
  MultiTensorApply multi_apply;
  for (const Kept& kept : batches) {
    RecordedBatch& batch = window.batches.emplace_back(kept.recorded);
    for (size_t index = 0; index < batch.tensors.size(); ++index) {
      at::Tensor& tensor = batch.tensors[index];
      if (!kept.versions[index]) continue;
      window.is_whole = window.is_whole && version_of(tensor) == kept.versions[index];
      tensor = multi_apply.clone(tensor.detach()).requires_grad_(tensor.requires_grad());
    }
    const Tensors saved = kept.buffers ? kept.buffers->saved() : Tensors();
    if (!kept.buffers || saved.size() != names.size()) continue;
    NamedTensors& buffers = batch.buffers.emplace();
    for (size_t index = 0; index < names.size(); ++index) buffers.insert(names[index], saved[index]);
  }
  multi_apply.launch();
  return window;
}

}  // namespace ampguard::internal
