// A BatchNorm in TorchScript. Its momentum is compiled in, so another is imitated around each call of the model.
#pragma once

#include <c10/core/GradMode.h>

#include <cmath>

#include "ampguard/core/batch_norm_like.h"
#include "ampguard/core/internal/libtorch_private.h"
#include "ampguard/core/internal/snapshots.h"
#include "ampguard/nn/script_module.h"

namespace ampguard::internal {

class ScriptBatchNorm final : public ScriptModule, public BatchNormLike {
 public:
  ScriptBatchNorm(const torch::jit::Module& script, std::optional<double> momentum)
      : ScriptModule(script), compiled_(momentum), options_(named_buffers()["running_mean"].numel()) {
    options_.momentum(momentum);
  }

  torch::nn::BatchNormOptions& batch_norm_options() override { return options_; }

  // From zero, the compiled momentum leaves a known multiple of the batch's own statistics.
  void before_call() {
    if (options_.momentum() == compiled_ || !is_training()) return;
    before_.clear();
    for (const at::Tensor& buffer : tracked()) {
      before_.push_back(buffer.clone());
      unversioned(buffer).zero_();
    }
  }
  void after_call() {
    if (before_.empty()) return;
    const at::NoGradGuard no_grad;
    const Tensors before = std::exchange(before_, {});
    const Tensors now = tracked();
    const auto calls = now.back().item<double>();
    overwrite_buffer(now.back(), now.back() + before.back());
    const auto taken_at = [&](double momentum) { return 1 - std::pow(1 - momentum, calls); };
    const double taken = compiled_ ? taken_at(*compiled_) : 1;
    const double wanted = options_.momentum() ? taken_at(*options_.momentum()) : calls / now.back().item<double>();
    for (size_t index = 0; index + 1 < now.size(); ++index) {
      overwrite_buffer(now[index],
                       calls > 0 && taken > 0 ? before[index].lerp(now[index] / taken, wanted) : before[index]);
    }
  }

 private:
  Tensors tracked() const {
    const NamedTensors own = named_buffers(/*recurse=*/false);
    return {own["running_mean"], own["running_var"], own["num_batches_tracked"]};
  }

  std::optional<double> compiled_;
  torch::nn::BatchNormOptions options_;
  Tensors before_;
};

}  // namespace ampguard::internal
