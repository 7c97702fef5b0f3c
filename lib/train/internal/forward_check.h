// What decides whether a forward pass counts: its loss, and BatchNorm's running variances. Both reach the host in one
// copy, and a kernel can act on them before the host knows.
#pragma once

#include "ampguard/base/internal/host_copy.h"
#include "ampguard/base/internal/snapshots.h"

namespace ampguard::internal {

class ForwardCheck {
 public:
  // `before` is from before the pass.
  ForwardCheck(const at::Tensor& loss, torch::nn::Module& model, const BufferSnapshot& before);

  // An fp32 scalar beside the loss, which is finite just if the pass counts.
  const at::Tensor& witness() const { return witness_; }

  // The first call of either waits for the device, unless something else has.
  double loss() const { return on_host_.wait()[0].item<double>(); }
  bool passes() const;

 private:
  at::Tensor witness_;
  HostCopy on_host_;
};

}  // namespace ampguard::internal
