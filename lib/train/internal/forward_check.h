// What decides whether a forward pass counts: its loss, and BatchNorm's running variances. Both reach the host in one
// copy, and a kernel can act on them before the host knows.
#pragma once

#include <ATen/ops/stack.h>

#include <cmath>

#include "ampguard/base/internal/bulk.h"
#include "ampguard/base/internal/host_copy.h"
#include "ampguard/base/internal/modules.h"

namespace ampguard::internal {

class ForwardCheck {
 public:
  ForwardCheck(const at::Tensor& loss, torch::nn::Module& model)
      : witness_(witness_of(loss.detach().reshape({}), running_variances(model))),
        on_host_(witness_.scalar_type() == loss.scalar_type() && witness_.is_alias_of(loss)
                     ? witness_.view({1})
                     : at::stack({loss.detach().reshape({}).to(at::kDouble), witness_.to(at::kDouble)})) {}

  // An fp32 scalar beside the loss. It is finite if the loss and all variances are finite in fp32.
  const at::Tensor& witness() const { return witness_; }

  // The first call of either waits for the device, unless something else has.
  double loss() const { return on_host_.wait()[0].item<double>(); }
  bool witness_is_finite() const { return std::isfinite(on_host_.wait()[-1].item<double>()); }

 private:
  static at::Tensor witness_of(const at::Tensor& loss, const Tensors& variances) {
    if (variances.empty()) return loss.to(at::kFloat);
    Bulk times_zero(0);
    const at::Tensor zeros_if_finite = times_zero.joined_products(variances, loss.device());
    times_zero.launch();
    return zeros_if_finite.sum().add_(loss.to(at::kFloat));
  }

  at::Tensor witness_;
  HostCopy on_host_;
};

}  // namespace ampguard::internal
