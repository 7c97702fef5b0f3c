// The step() of a torch::optim optimizer cannot be seen coming, applies whatever it is given, and may write through
// data(), which no version counts. So where a loop calls it directly, this class reads the gradients and the weights.
#pragma once

#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/multi_tensor.h"

namespace ampguard::internal {

// Each method waits for the device.
class BareStepWatch {
 public:
  BareStepWatch(const torch::optim::Optimizer& optimizer, at::Device device) : optimizer_(optimizer), device_(device) {}

  bool has_stepped() const { return checksums_.defined() && !checksums_.equal(checksums_now()); }
  // Returns has_stepped(), which then refers to this moment.
  bool mark() {
    const at::Tensor before = std::exchange(checksums_, checksums_now());
    return before.defined() && !before.equal(checksums_);
  }

  bool has_non_finite_gradient() const {
    MultiTensorReduce multi_reduce(device_);
    for (const at::Tensor& parameter : parameters_of(optimizer_)) multi_reduce.non_finite(parameter.grad());
    return multi_reduce.launch().any().item<bool>();
  }

 private:
  at::Tensor checksums_now() const {
    MultiTensorReduce multi_reduce(device_);
    for (const at::Tensor& parameter : parameters_of(optimizer_)) multi_reduce.checksum(parameter);
    return multi_reduce.launch().cpu();
  }

  const torch::optim::Optimizer& optimizer_;
  at::Device device_;
  at::Tensor checksums_;
};

}  // namespace ampguard::internal
