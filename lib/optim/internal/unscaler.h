// An Unscaler divides the gradients of a scaled backward pass by the scale, adds them to the leaves' gradients in fp32
// or wider, and records what overflowed. Dense fp32 and narrow gradients take one launch for each device.
#pragma once

#include <mutex>

#include "ampguard/optim/internal/loss_scale.h"

namespace ampguard::internal {

struct ScaledGradient {
  at::Tensor leaf;
  at::Tensor values;
};

// The result holds the values that a gradient of any layout stores, as real numbers.
at::Tensor stored_numbers(const at::Tensor& gradient);
// The result is a copy in which `change` has been applied to those values. LibTorch cannot divide most sparse layouts.
at::Tensor map_numbers(const at::Tensor& gradient, const std::function<at::Tensor(const at::Tensor&)>& change);

class Unscaler {
 public:
  // An optimizer that steps by itself on these gradients moves the scale of `owner`, unless that is null.
  explicit Unscaler(std::shared_ptr<LossScale> owner) : owner_(std::move(owner)) {}

  // `scale` and `loss` are fp32 scalars, which kernels::Unscale explains. No leaf may be listed twice.
  void add(std::vector<ScaledGradient> gradients, const at::Tensor& scale, const at::Tensor& loss);

 private:
  struct Captured {
    CapturedGraphs graph;
    Tensors in_use;
  };

  std::shared_ptr<LossScale> owner_;
  std::mutex mutex_;
  std::vector<Captured> captured_;
};

}  // namespace ampguard::internal
