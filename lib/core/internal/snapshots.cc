#include "ampguard/core/internal/snapshots.h"

#include <ATen/Context.h>
#include <ATen/MemoryOverlap.h>
#include <c10/core/GradMode.h>
#include <torch/cuda.h>

#include <algorithm>
#include <mutex>

#include <ATen/CPUGeneratorImpl.h>
#include <span>
#include "ampguard/core/internal/deferred.h"
#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/multi_tensor.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/core/internal/random_state.h"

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

at::Tensor fit_for(const at::Tensor& tensor, const at::Tensor& values) {
  if (values.layout() == tensor.layout() && values.dtype() == tensor.dtype()) return values.detach();
  at::Tensor fitted = fetched(values).detach();
  if (fitted.layout() != tensor.layout()) fitted = fitted.to_dense();
  if (fitted.layout() != tensor.layout()) {
    const bool in_blocks = tensor.layout() == at::kSparseBsr || tensor.layout() == at::kSparseBsc;
    const std::vector<int64_t> block =
        in_blocks ? tensor.values().sizes().slice(tensor.dim() - tensor.dense_dim() - 1, 2).vec()
                  : std::vector<int64_t>();
    fitted = fitted.to_sparse(tensor.layout(), in_blocks ? at::OptionalIntArrayRef(block) : std::nullopt,
                              tensor.dense_dim());
  }
  return fitted.to(tensor.scalar_type());
}

void overwrite_buffer(const at::Tensor& buffer, const at::Tensor& values) {
  if (buffer.layout() == at::kStrided && buffer.sizes() == values.sizes() &&
      at::has_internal_overlap(buffer) != at::MemOverlap::Yes) {
    // Not through its version counter: a graph that is still in use may have saved this buffer.
    copy_values(unversioned(buffer), values);
    return;
  }
  const at::Tensor fitted = fit_for(buffer, fetched(values)).to(buffer.device());
  if (buffer.layout() == at::kStrided || buffer.is_sparse()) {
    buffer.set_data(fitted.clone());
  } else {
    // On a compressed layout, set_data() leaves the elements as they were.
    const at::NoGradGuard no_grad;
    buffer.resize_as_sparse_(fitted).copy_(fitted);
  }
}

BufferSnapshot::BufferSnapshot(const torch::nn::Module& model) {
  MultiTensorApply multi_apply;
  for (const at::Tensor& buffer : model.buffers()) live_and_saved_.emplace_back(buffer, multi_apply.clone(buffer));
  multi_apply.launch();
}

BufferSnapshot::BufferSnapshot(const torch::nn::Module& model, const Tensors& saved) {
  const Tensors live = model.buffers();
  TORCH_CHECK_VALUE(live.size() == saved.size(), "the model has ", live.size(), " buffers, but ", saved.size(),
                    " were saved");
  for (size_t index = 0; index < live.size(); ++index)
    live_and_saved_.emplace_back(live[index], fit_for(live[index], saved[index]).to(live[index].device()));
}

Tensors BufferSnapshot::saved() const {
  Tensors tensors;
  for (const auto& buffer : live_and_saved_) tensors.push_back(buffer.second);
  return tensors;
}

void BufferSnapshot::restore(const std::function<bool(const at::Tensor&)>& holds_data) const {
  MultiTensorApply multi_apply;
  for (const auto& [live, saved] : live_and_saved_) {
    if (multi_apply.try_to_copy(live, saved)) continue;
    if ((holds_data && holds_data(live)) || !has_only_grown(live, saved)) overwrite_buffer(live, saved);
  }
  multi_apply.launch();
}

void BufferSnapshot::restore_only(const std::function<bool(const at::Tensor&)>& is_wanted) const {
  BufferSnapshot some = *this;
  std::erase_if(some.live_and_saved_, [&](const auto& buffer) { return !is_wanted(buffer.first); });
  some.restore();
}

bool BufferSnapshot::still_finite() const {
  return live_and_saved_.empty() || !is_spoiled(live_and_saved_.front().first.device()).item<bool>();
}

at::Tensor BufferSnapshot::is_spoiled(at::Device device) const {
  MultiTensorReduce multi_reduce(device);
  for (const auto& [live, saved] : live_and_saved_) {
    multi_reduce.non_finite(live);
    multi_reduce.non_finite(saved);
  }
  const at::Tensor has_any = multi_reduce.launch().view({std::ssize(live_and_saved_), 2}).gt(0);
  return has_any.select(1, 0).gt(has_any.select(1, 1)).any();
}

RandomSnapshot::RandomSnapshot(at::Device device, RnnMasks masks)
    : holds_rnn_masks_(masks == RnnMasks::kAlways || at::globalContext().deterministicAlgorithms()) {
  std::vector<at::Device> devices = {at::kCPU};
  for (int index = 0; device.is_cuda() && index < static_cast<int>(torch::cuda::device_count()); ++index) {
    devices.emplace_back(at::kCUDA, index);
  }
  for (const at::Device each : devices) {
    at::Generator generator = at::globalContext().defaultGenerator(each);
    const std::scoped_lock lock(generator.mutex());
    generators_and_states_.emplace_back(generator, generator.get_state());
    if (each.is_cuda() && holds_rnn_masks_) generator.set_state(generators_and_states_.back().second);
  }
}

RandomSnapshot::RandomSnapshot(at::Device device, const Tensors& saved) : RandomSnapshot(device) {
  TORCH_CHECK_VALUE(!saved.empty(), "no random state was saved");
  for (size_t index = 0; index < std::min(saved.size(), generators_and_states_.size()); ++index) {
    auto& [generator, state] = generators_and_states_[index];
    generator.clone().set_state(saved[index]);  // throws now, rather than halfway through a restore
    state = saved[index];
  }
}

Tensors RandomSnapshot::saved() const {
  Tensors states;
  for (const auto& generator : generators_and_states_) states.push_back(generator.second);
  return states;
}

Tensors RandomSnapshot::states_now() const {
  Tensors states;
  for (const auto& [shared, state] : generators_and_states_) {
    at::Generator generator = shared;
    const std::scoped_lock lock(generator.mutex());
    states.push_back(generator.get_state());
  }
  return states;
}

uint64_t RandomSnapshot::cpu_seed() const {
  at::Generator copy = at::make_generator<at::CPUGeneratorImpl>();
  copy.set_state(generators_and_states_.front().second);
  return copy.current_seed();
}

bool RandomSnapshot::is_now() const { return std::ranges::equal(saved(), states_now(), &at::Tensor::equal); }

void RandomSnapshot::restore() const {
  RandomScope::as_own([&] { restore_from(0); });
}

void RandomSnapshot::restore_from(size_t first) const {
  for (const auto& [shared, state] : std::span(generators_and_states_).subspan(first)) {
    at::Generator generator = shared;
    const std::scoped_lock lock(generator.mutex());
    if (holds_rnn_masks_ || generator.device().is_cpu() || !generator.get_state().equal(state))
      generator.set_state(state);
  }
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
