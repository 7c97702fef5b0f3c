// Buffers and training modes, which a forward pass changes as a side effect, saved so that they can be restored.
#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/nn/module.h>

#include "ampguard/core/internal/deferred.h"
#include "ampguard/core/internal/operator_observers.h"
#include "ampguard/core/internal/random_state.h"

namespace ampguard::internal {

class BufferSnapshot {
 public:
  using Filter = std::function<bool(const at::Tensor& buffer)>;

  explicit BufferSnapshot(const torch::nn::Module& model);
  // `saved` comes from another snapshot's saved(). The constructor throws if it does not fit the model.
  BufferSnapshot(const torch::nn::Module& model, const Tensors& saved);

  Tensors saved() const { return saved_; }
  // A buffer that has only grown, and still starts with its old values, is left as it is unless it `holds_data`. Such a
  // buffer is a cache, whose length the model may keep in a plain variable.
  void restore(const Filter& holds_data = nullptr) const { restore_only(nullptr, holds_data); }
  void restore_only(const Filter& is_wanted, const Filter& holds_data = nullptr) const;
  // still_finite() says whether every buffer that was finite still is. It waits for the device.
  bool still_finite() const { return live_.empty() || !is_spoiled(live_.front().device()).item<bool>(); }
  // is_spoiled() says the opposite, as a scalar on `device`, and does not wait.
  at::Tensor is_spoiled(at::Device device) const;

 private:
  Tensors live_;
  Tensors saved_;
};

// SideEffectGuard restores the buffers and the generators when it ends. It surrounds passes that must not change a run,
// and has to be shown each of their batches.
class SideEffectGuard {
 public:
  SideEffectGuard(torch::nn::Module& model, at::Device device) : buffers_(model), random_(device), tracker_(model) {}

  void track(const Tensors& batch) { tracker_.track(batch); }

 private:
  BufferSnapshot buffers_;
  RandomScope random_;
  BatchTracker tracker_;
  ScopeGuard restore_{[this] {
    buffers_.restore([&](const at::Tensor& buffer) { return tracker_.depends_on_batch(buffer); });
    random_.rewind();
  }};
};

// A RollbackScope says that the caller of a forward pass checks BatchNorm's statistics afterwards and restores them
// itself. An Autocast inside the scope therefore has to leave an overflow in the statistics, where it will be seen.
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

// Outside a RollbackScope, an Autocast itself drops BatchNorm statistics that are not finite. A StatisticsWatch learns
// of that, for the layers that its own thread runs.
class StatisticsWatch {
 public:
  StatisticsWatch() : outer_(std::exchange(current(), this)) {}
  ~StatisticsWatch() { current() = outer_; }
  StatisticsWatch(const StatisticsWatch&) = delete;
  StatisticsWatch& operator=(const StatisticsWatch&) = delete;

  static void note(const at::Tensor& were_finite) {
    if (current() != nullptr) current()->were_finite_.push_back(were_finite);
  }
  // Each call of a layer has a scalar, on its device.
  const Tensors& were_finite() const { return were_finite_; }

 private:
  static StatisticsWatch*& current() {
    thread_local StatisticsWatch* watch = nullptr;
    return watch;
  }

  StatisticsWatch* outer_;
  Tensors were_finite_;
};

// A list of modes says whether each of all_modules() is in training mode.
std::vector<bool> modes_of(torch::nn::Module& model);
void set_modes(torch::nn::Module& model, const std::vector<bool>& modes);

// When the result ends, each submodule gets its own training mode back, so that a layer frozen in eval stays frozen.
[[nodiscard]] ScopeGuard keep_modes(torch::nn::Module& model);

}  // namespace ampguard::internal
