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

// Whether each of all_modules() is in training mode.
std::vector<bool> modes_of(torch::nn::Module& model);
void set_modes(torch::nn::Module& model, const std::vector<bool>& modes);

// When the result ends, each submodule gets its own training mode back, so that a layer frozen in eval stays frozen.
[[nodiscard]] ScopeGuard keep_modes(torch::nn::Module& model);

}  // namespace ampguard::internal

// Puts the buffers and the random numbers back when it ends, for passes over batches that must not change a run.
//
//   SideEffectGuard side_effects(model, device);
//   batches.for_each([&](const Batch& batch) {
//     side_effects.track(batch);
//     model.forward(batch[0]);
//   });

#include "ampguard/core/internal/operator_observers.h"
#include "ampguard/core/internal/random_state.h"

namespace ampguard::internal {

class SideEffectGuard {
 public:
  SideEffectGuard(torch::nn::Module& model, at::Device device) : buffers_(model), random_(device), flow_(model) {}

  void track(const Tensors& batch) { flow_.track(batch); }

 private:
  BufferSnapshot buffers_;
  RandomScope random_;
  BatchTracker flow_;
  ScopeGuard put_back_{[this] {
    buffers_.restore([&](const at::Tensor& buffer) { return flow_.depends_on_batch(buffer); });
    random_.rewind();
  }};
};

}  // namespace ampguard::internal

// Says that the caller of a forward pass looks at BatchNorm's statistics afterwards and puts them back itself, so that
// an Autocast inside has to leave an overflow there to be seen.
//
//   const RollbackScope scope;
//   if (!forward(batch) || !before.still_finite()) before.restore();

#include <c10/util/ThreadLocalDebugInfo.h>

namespace ampguard::internal {

class RollbackScope {
 public:
  static bool is_open() {
    return dynamic_cast<Mark*>(c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::TEST_INFO)) != nullptr;
  }

 private:
  // Unlike a thread_local, debug info reaches the threads of replicas and of autograd.
  struct Mark final : c10::DebugInfoBase {};
  c10::DebugInfoGuard guard_{c10::DebugInfoKind::TEST_INFO, std::make_shared<Mark>()};
};

}  // namespace ampguard::internal
