// State that a forward pass changes as a side effect, saved so that it can be put back.
#pragma once

#include <ATen/core/Generator.h>
#include <torch/nn/module.h>

#include <utility>
#include <vector>

#include "ampguard/core/internal/scope_guard.h"
#include "ampguard/core/types.h"

namespace ampguard::internal {

// `values` in `tensor`'s layout and type. Whatever can go wrong in overwriting a tensor, but for memory, goes wrong
// here. Deferred values that already fit stay deferred.
at::Tensor fit_for(const at::Tensor& tensor, const at::Tensor& values);
// In place if it can be, but a buffer may have changed its shape, or be expanded or sparse.
void overwrite_buffer(const at::Tensor& buffer, const at::Tensor& values);

class BufferSnapshot {
 public:
  explicit BufferSnapshot(const torch::nn::Module& model);
  // Of what another's saved() held. Throws if that does not fit.
  BufferSnapshot(const torch::nn::Module& model, const Tensors& saved);

  Tensors saved() const;
  // A buffer that has only grown, with its old values still at its start, is left so unless it `holds_data`. It is then
  // a cache, whose length the model may keep in a plain variable.
  void restore(const std::function<bool(const at::Tensor&)>& holds_data = nullptr) const;
  void restore_only(const std::function<bool(const at::Tensor&)>& is_wanted) const;
  // Whether every floating buffer that was finite still is. Waits for the device.
  bool still_finite() const;
  // The opposite, as a scalar on `device`, with no wait.
  at::Tensor is_spoiled(at::Device device) const;

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> live_and_saved_;
};

// The CPU's default generator and, given a CUDA device, those of all CUDA devices: replicas draw from them too.
//
// cuDNN's RNN dropout has a state of its own, which cannot be saved. Its masks follow from a snapshot only if the
// generator is set both when that is taken and when it is restored, and each time cuDNN waits and builds that state
// again.
enum class RnnMasks : uint8_t { kIfRepeatable, kAlways };

class RandomSnapshot {
 public:
  explicit RandomSnapshot(at::Device device, RnnMasks masks = RnnMasks::kIfRepeatable);
  // Of what another's saved() held. A generator that only one of the two has is left as it is.
  RandomSnapshot(at::Device device, const Tensors& saved);

  Tensors saved() const;
  Tensors states_now() const;  // of the same generators
  uint64_t cpu_seed() const;
  bool is_now() const;
  // These two set the generators whoever else draws from them. A RandomScope is for taking back one's own draws.
  void restore() const;
  void restore_on_gpus() const { restore_from(1); }

 private:
  void restore_from(size_t first) const;

  std::vector<std::pair<at::Generator, at::Tensor>> generators_and_states_;
  bool holds_rnn_masks_;
};

// Whether each of all_modules() is in training mode.
std::vector<bool> modes_of(torch::nn::Module& model);
void set_modes(torch::nn::Module& model, const std::vector<bool>& modes);

// When the result ends, each submodule gets its own training mode back, so that a layer frozen in eval stays frozen.
[[nodiscard]] ScopeGuard keep_modes(torch::nn::Module& model);

}  // namespace ampguard::internal
