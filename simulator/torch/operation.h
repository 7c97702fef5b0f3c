// An Operation is one operator's work on a simulated device. The CPU's kernels do that work on twins, which are CPU
// tensors over the same bytes.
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
  // The work is queued on the current stream of `device`. Meanwhile, autocast and profilers do not see this thread.
  Operation(const char* name, c10::Device device);

  // Tracks the access. An undefined tensor and one in ordinary host memory are their own twins.
  at::Tensor twin_of(const at::Tensor& tensor, Use use);
  // Carries over what was done to the twins that were asked for with kWrite: they may have been resized.
  void write_back();
  // Returns the device's tensor for a twin, for a view of one, or for a new CPU tensor.
  at::Tensor deliver(const at::Tensor& result);

  bool is_captured() const { return capture_on(work_.stream) != 0; }
  // Call this in a capture, once the results are delivered. `again` does the work once more on the same twins.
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
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;  // Each pair is an original and its twin.
};

}  // namespace ampguard::simulator
