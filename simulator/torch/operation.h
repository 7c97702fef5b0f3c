// One operator's work on a simulated device. It is done by the CPU's kernels, on twins: CPU tensors over the same
// bytes.
//
//   Operation operation("aten::neg", input.device());
//   return operation.deliver(operation.twin_of(input, Use::kRead).neg());
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>

#include <utility>
#include <vector>

#include "simulator/core/capture.h"
#include "simulator/core/memory.h"

namespace ampguard::simulator {

class Operation {
 public:
  // Queued on the current stream of `device`. For as long as it lives, autocast and profilers do not see this thread.
  Operation(const char* name, c10::Device device);

  // Tracks the access. An undefined tensor and one in ordinary host memory are their own twins.
  at::Tensor twin_of(const at::Tensor& tensor, Use use);
  // Carries over what was done to the twins that were asked for with kWrite: they may have been resized.
  void write_back();
  // The device's tensor for a twin, for a view of one, or for a new CPU tensor.
  at::Tensor deliver(const at::Tensor& result);

  bool is_captured() const { return capture_on(work_.stream) != 0; }
  // In a capture, once the results are delivered. `again` does the work once more on the same twins.
  void replay_with(std::function<void()> again) const;

  void make_host_wait() const;
  c10::Device device() const { return on_device_.current_device(); }

 private:
  struct Twin {
    at::Tensor original;
    at::Tensor twin;
    bool written = false;
  };

  c10::Storage twin_of(const c10::Storage& storage);
  c10::Storage deliver(const c10::Storage& storage);
  c10::DataPtr copy_to_device(const c10::Storage& storage) const;

  c10::DeviceGuard on_device_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  at::DisableRecordFunctionGuard unobserved_;
  Work work_;
  std::vector<Twin> tensors_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;  // the original, and its twin
};

}  // namespace ampguard::simulator
