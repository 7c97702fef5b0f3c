#include "ampguard/optim/refresh_batch_norm.h"

#include <c10/core/GradMode.h>

#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/core/internal/snapshots.h"

namespace ampguard {
namespace {

struct Layer {
  torch::nn::Module* module;
  torch::nn::BatchNormOptions* options;
  std::optional<double> momentum;
};

std::vector<Layer> layers_to_refresh(torch::nn::Module& model) {
  std::vector<Layer> layers;
  for (torch::nn::Module* module : internal::all_modules(model)) {
    torch::nn::BatchNormOptions* options = internal::batch_norm_options(*module);
    if (options != nullptr && options->track_running_stats() && module->is_training()) {
      layers.push_back({.module = module, .options = options, .momentum = options->momentum()});
    }
  }
  return layers;
}

}  // namespace

int64_t refresh_batch_norm(torch::nn::Module& model, const Batches& batches,
                           const std::function<bool(const Batch&)>& forward) {
  const at::NoGradGuard no_grad;
  const internal::ScopeGuard modes = internal::keep_modes(model);
  if (!model.is_training()) model.train();
  const std::vector<Layer> layers = layers_to_refresh(model);
  if (layers.empty()) return 0;

  // Everything is put back, after an exception too. Any fresh statistics are then written over the old ones.
  std::vector<internal::BufferSnapshot> fresh;
  const internal::ScopeGuard put_back([&] {
    for (const Layer& layer : layers) layer.options->momentum(layer.momentum);
    for (const internal::BufferSnapshot& statistics : fresh) statistics.restore();
  });
  internal::SideEffectGuard side_effects(model, layers.front().module->buffers().front().device());

  for (const Layer& layer : layers) {
    layer.options->momentum(std::nullopt);  // With no momentum, LibTorch takes a plain mean.
    for (const auto& buffer : layer.module->named_buffers(/*recurse=*/false)) {
      buffer->fill_(buffer.key() == "running_var" ? 1 : 0);
    }
  }
  int64_t counted = 0;
  batches.for_each_in_epoch(0, [&](const Batch& batch) {
    side_effects.track(batch);
    const internal::BufferSnapshot before(model);
    const internal::RollbackScope scope;
    if (forward(batch) && before.still_finite()) {
      ++counted;
    } else {
      before.restore();
    }
  });
  for (const Layer& layer : layers) {
    if (layer.module->named_buffers()["num_batches_tracked"].item<int64_t>() > 0) fresh.emplace_back(*layer.module);
  }
  return counted;
}

}  // namespace ampguard
