#include "ampguard/diagnose/internal/deviation.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_real.h>

#include <cmath>

#include "kernels/ieee.h"

namespace ampguard::internal {

at::Tensor as_real_numbers(const at::Tensor& tensor, at::Device device) {
  const at::Tensor dense = tensor.detach().to_dense();
  return (dense.is_complex() ? at::view_as_real(dense.resolve_conj()) : dense).to(device, at::kDouble).reshape(-1);
}

Deviation deviation_of(const at::Tensor& tensor, const at::Tensor& reference, at::ScalarType type,
                       const Rounding& rounding) {
  const double limit = (type == at::kHalf ? 65504 : FLT_MAX) * (1 - (4 * rounding.relative));
  const at::Tensor exact = as_real_numbers(reference, reference.device());
  const at::Tensor error = as_real_numbers(tensor, reference.device()) - exact;
  const auto norms = [](const at::Tensor& off, const at::Tensor& of) {
    const at::Tensor all = at::stack({off.norm(), of.norm(), off.abs().max(), of.abs().max()}).cpu();
    const double* values = all.const_data_ptr<double>();
    return std::array{values[0], values[1], values[2], values[3]};
  };
  std::array found = norms(error, exact);
  const bool all_fit = !is_nan(found[3]) && found[3] <= limit;
  if (!all_fit) {
    const at::Tensor fits = exact.abs() <= limit;
    found = norms(error.where(fits, 0), exact.where(fits, 0));
  }
  const double floor = rounding.smallest_normal;
  const auto share = [](double off, double of) { return is_nan(off) ? INFINITY : off / of; };
  return {.shares = {share(found[0], found[1] + (floor * std::sqrt(static_cast<double>(exact.numel())))),
                     share(found[2], found[3] + floor)},
          .has_left_some_out = !all_fit};
}

// One element's slack may be 0 by chance, so a block of them shares the largest. A saturated softmax moves only a few
// elements, though any of them could have been the one, so each block also gets a little of the whole result's slack.
at::Tensor less_its_slack(const at::Tensor& actual, const at::Tensor& exact, const at::Tensor& slack) {
  constexpr int64_t kBlock = 1024;
  const at::Tensor blocks =
      at::constant_pad_nd(slack, {0, (kBlock - (slack.numel() % kBlock)) % kBlock}).view({-1, kBlock});
  const at::Tensor nearby = blocks.amax(1, /*keepdim=*/true).expand_as(blocks).flatten().narrow(0, 0, slack.numel());
  const at::Tensor excused = nearby + (slack.max() / kBlock);
  return actual - (actual - exact).clamp(-excused, excused);
}

}  // namespace ampguard::internal
