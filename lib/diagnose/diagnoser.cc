#include "ampguard/diagnose/diagnoser.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "ampguard/core/internal/checks.h"
#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/diagnose/internal/probe.h"

namespace ampguard {

Diagnoser::Diagnoser(torch::nn::Module& model, LossFunction loss, const DiagnoserOptions& options)
    : model_(&model), loss_(std::move(loss)), options_(options) {
  TORCH_CHECK_VALUE(loss_, "ampguard: the Diagnoser's loss function is empty");
  internal::check_positive("scale", options.scale);
}

std::vector<int64_t> Diagnoser::bad_rows(const Batch& batch, std::vector<std::optional<int64_t>> axes) const {
  if (axes.empty()) axes.assign(batch.size(), 0);
  AMPGUARD_CHECK_OPTION(axes.size() == batch.size(), "the number of axes", axes.size(), batch.size());
  std::optional<int64_t> rows;
  for (size_t index = 0; index < batch.size(); ++index) {
    if (!batch[index].defined()) axes[index].reset();
    if (!axes[index]) continue;
    const int64_t size = batch[index].dim() > 0 ? batch[index].size(*axes[index]) : -1;
    TORCH_CHECK_VALUE(size >= 0 && rows.value_or(size) == size, "ampguard: tensor ", index, " of the batch is ",
                      batch[index].sizes(), ", which does not have the batch's rows on axis ", *axes[index],
                      "; give bad_rows() the axes");
    rows = size;
  }

  const internal::Probe probe(*model_, loss_);
  // Over one row BatchNorm would find no variance, and blow healthy gradients up. It uses its running statistics.
  const internal::ScopeGuard modes = internal::keep_modes(*model_);
  for (torch::nn::Module* module : internal::all_modules(*model_)) {
    if (internal::batch_norm_options(*module) != nullptr) module->eval();
  }
  std::vector<int64_t> bad;
  for (int64_t row = 0; row < rows.value_or(0); ++row) {
    // Twice, because a BatchNorm that keeps no statistics needs two rows.
    Batch alone = batch;
    for (size_t index = 0; index < batch.size(); ++index) {
      if (!axes[index]) continue;
      const at::Tensor one = batch[index].narrow(*axes[index], row, 1);
      alone[index] = at::cat({one, one}, *axes[index]);
    }
    const at::Tensor loss = probe.loss(alone, options_.precision);
    const double share = options_.scale / static_cast<double>(*rows);
    if (!loss.defined() || !internal::all_finite(loss) ||
        !std::ranges::all_of(probe.gradients(loss, share), internal::all_finite)) {
      bad.push_back(row);
    }
  }
  return bad;
}

GradientFlow Diagnoser::gradient_flow(const Batch& batch) const {
  const internal::Probe probe(*model_, loss_);
  const auto gradients_of = [&](const at::Tensor& loss) {
    TORCH_CHECK_VALUE(loss.defined(), "ampguard: gradient_flow() needs a batch that has a loss");
    return probe.gradients(loss, options_.scale);
  };
  const Tensors actual = gradients_of(probe.loss(batch, options_.precision));
  Tensors in_fp32;
  probe.with_fp32_loss(batch, [&](const at::Tensor& loss) { in_fp32 = gradients_of(loss); });

  GradientFlow flow;
  for (size_t index = 0; index < actual.size(); ++index) {
    const std::string& name = probe.trainable()[index].key();
    if (!actual[index].defined() || !in_fp32[index].defined()) {
      flow.without_gradient.push_back(name);
      continue;
    }
    const at::Tensor zero = actual[index].to_dense().eq(0);
    if (zero.all().item<bool>()) flow.only_zeros.push_back(name);
    const auto lost = zero.logical_and(in_fp32[index].to_dense().ne(0)).sum().item<double>();
    flow.underflow.insert(name, lost / static_cast<double>(std::max<int64_t>(zero.numel(), 1)));
  }
  return flow;
}

}  // namespace ampguard
