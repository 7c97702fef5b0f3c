#include "ampguard/base/internal/snapshots.h"

#include <ATen/Context.h>
#include <torch/cuda.h>

#include <algorithm>
#include <mutex>

#include "ampguard/base/internal/libtorch_private.h"
#include "ampguard/base/internal/modules.h"
#include "ampguard/base/internal/precision.h"

namespace ampguard::internal {

void overwrite_buffer(const at::Tensor& buffer, const at::Tensor& values) {
  if (buffer.is_sparse()) {
    buffer.set_data(values.to_sparse().to(buffer.device(), buffer.scalar_type()).clone());
  } else if (buffer.sizes() == values.sizes() && buffer.is_non_overlapping_and_dense()) {
    // Not through its version counter: a graph that is still in use may have saved this buffer.
    unversioned(buffer).copy_(values);
  } else {
    buffer.set_data(values.to(buffer.device(), buffer.scalar_type()).clone());
  }
}

BufferSnapshot::BufferSnapshot(const torch::nn::Module& model) {
  for (const at::Tensor& buffer : model.buffers()) live_and_saved_.emplace_back(buffer, buffer.detach().clone());
}

BufferSnapshot::BufferSnapshot(const torch::nn::Module& model, const Tensors& saved) {
  const Tensors live = model.buffers();
  TORCH_CHECK_VALUE(live.size() == saved.size(), "the model has ", live.size(), " buffers, but ", saved.size(),
                    " were saved");
  for (size_t index = 0; index < live.size(); ++index)
    live_and_saved_.emplace_back(live[index], saved[index].to(live[index].device()));
}

Tensors BufferSnapshot::saved() const {
  Tensors tensors;
  for (const auto& buffer : live_and_saved_) tensors.push_back(buffer.second);
  return tensors;
}

void BufferSnapshot::restore() const {
  for (const auto& [live, saved] : live_and_saved_) overwrite_buffer(live, saved);
}

bool BufferSnapshot::still_finite() const {
  return std::ranges::all_of(live_and_saved_, [](const std::pair<at::Tensor, at::Tensor>& buffer) {
    return all_finite(buffer.first) || !all_finite(buffer.second);
  });
}

RandomSnapshot::RandomSnapshot(at::Device device) {
  std::vector<at::Device> devices = {at::kCPU};
  for (int index = 0; device.is_cuda() && index < static_cast<int>(torch::cuda::device_count()); ++index) {
    devices.emplace_back(at::kCUDA, index);
  }
  for (const at::Device each : devices) {
    at::Generator generator = at::globalContext().defaultGenerator(each);
    const std::scoped_lock lock(generator.mutex());
    generators_and_states_.emplace_back(generator, generator.get_state());
    // cuDNN's RNN dropout has a state of its own, which cannot be saved. Setting the generator makes LibTorch seed
    // that again from the generator, so from here on the masks follow from what was saved.
    if (each.is_cuda()) generator.set_state(generators_and_states_.back().second);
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

void RandomSnapshot::restore() const {
  for (const auto& [shared, state] : generators_and_states_) {
    at::Generator generator = shared;
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  }
}

OnExit leave_no_traces(const torch::nn::Module& model, at::Device device) {
  return OnExit([traces = Traces(model, device)] { traces.restore(); });
}

OnExit keep_modes(torch::nn::Module& model) {
  std::vector<std::pair<torch::nn::Module*, bool>> modes;
  for (torch::nn::Module* module : all_modules(model)) modes.emplace_back(module, module->is_training());
  return OnExit([modes] {
    // train() sets a whole subtree, and parents come first.
    for (const auto& [module, training] : modes) {
      if (module->is_training() != training) module->train(training);
    }
  });
}

}  // namespace ampguard::internal
