#include "ampguard/core/internal/snapshots.h"

#include <algorithm>

#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/multi_tensor.h"
#include "ampguard/core/internal/precision.h"

namespace ampguard::internal {
namespace {

bool has_only_grown(const at::Tensor& live, const at::Tensor& saved) {
  if (live.layout() != at::kStrided || live.numel() <= saved.numel() || !all_finite(live)) return false;
  if (saved.numel() == 0) return true;
  if (live.dim() != saved.dim() || live.scalar_type() != saved.scalar_type()) return false;
  at::Tensor start = live;
  for (int64_t axis = 0; axis < live.dim(); ++axis) start = start.slice(axis, 0, saved.size(axis));
  return start.equal(saved);
}

}  // namespace

BufferSnapshot::BufferSnapshot(const torch::nn::Module& model) : live_(model.buffers()) {
  MultiTensorApply multi_apply;
  for (const at::Tensor& buffer : live_) saved_.push_back(multi_apply.clone(buffer));
  multi_apply.launch();
}

BufferSnapshot::BufferSnapshot(const torch::nn::Module& model, const Tensors& saved) : live_(model.buffers()) {
  TORCH_CHECK_VALUE(live_.size() == saved.size(), "the model has ", live_.size(), " buffers, but ", saved.size(),
                    " were saved");
  for (size_t index = 0; index < live_.size(); ++index)
    saved_.push_back(fit_for(live_[index], saved[index]).to(live_[index].device()));
}

void BufferSnapshot::restore_only(const Filter& is_wanted, const Filter& holds_data) const {
  MultiTensorApply multi_apply;
  for (size_t index = 0; index < live_.size(); ++index) {
    const at::Tensor& live = live_[index];
    if (is_wanted && !is_wanted(live)) continue;
    if ((holds_data && holds_data(live)) || !has_only_grown(live, saved_[index])) multi_apply.copy(live, saved_[index]);
  }
  multi_apply.launch();
}

at::Tensor BufferSnapshot::is_spoiled(at::Device device) const {
  MultiTensorReduce multi_reduce(device);
  for (size_t index = 0; index < live_.size(); ++index) {
    multi_reduce.non_finite(live_[index]);
    multi_reduce.non_finite(saved_[index]);
  }
  const at::Tensor has_any = multi_reduce.launch().view({std::ssize(live_), 2}).gt(0);
  return has_any.select(1, 0).gt(has_any.select(1, 1)).any();
}

std::vector<bool> modes_of(torch::nn::Module& model) {
  std::vector<bool> modes;
  for (const torch::nn::Module* module : all_modules(model)) modes.push_back(module->is_training());
  return modes;
}

void set_modes(torch::nn::Module& model, const std::vector<bool>& modes) {
  // train() sets a whole subtree, and parents come first.
  const std::vector<torch::nn::Module*> modules = all_modules(model);
  for (size_t index = 0; index < std::min(modules.size(), modes.size()); ++index) {
    if (modules[index]->is_training() != modes[index]) modules[index]->train(modes[index]);
  }
}

ScopeGuard keep_modes(torch::nn::Module& model) {
  return ScopeGuard([&model, modes = modes_of(model)] { set_modes(model, modes); });
}

}  // namespace ampguard::internal
