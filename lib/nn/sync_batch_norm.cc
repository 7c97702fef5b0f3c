#include "ampguard/nn/sync_batch_norm.h"

#include <torch/csrc/autograd/custom_function.h>

#include "ampguard/core/internal/precision.h"
#include "ampguard/core/internal/snapshots.h"
#include "ampguard/distributed/internal/coordinator.h"
#include "ampguard/distributed/ranks.h"

namespace ampguard {
namespace {

using Operation = internal::Coordinator::Operation;

struct Exchange : torch::CustomClassHolder {
  explicit Exchange(std::shared_ptr<Ranks> between) : ranks(std::move(between)) {}
  std::shared_ptr<Ranks> ranks;
  int64_t round = 0;
  double count = 0;
};

std::vector<int64_t> shape_of_channels(const at::Tensor& input) {
  std::vector<int64_t> shape(input.dim(), 1);
  shape[1] = input.size(1);
  return shape;
}

// The count, then each channel's mean and variance, in fp64 on the CPU.
at::Tensor own_moments(const at::Tensor& input) {
  if (input.numel() == 0) return at::zeros({1 + (2 * input.size(1))}, at::kDouble);
  std::vector<int64_t> axes = {0};
  for (int64_t axis = 2; axis < input.dim(); ++axis) axes.push_back(axis);
  const auto [variance, mean] = at::var_mean(input, at::IntArrayRef(axes), /*unbiased=*/false);
  return at::cat(
      {at::full({1}, input.numel() / input.size(1), at::kDouble), at::cat({mean, variance}).to(at::kCPU, at::kDouble)});
}

// From this rank's input to the mean and variance over all ranks, as the two rows of one tensor.
struct SharedMoments : torch::autograd::Function<SharedMoments> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const c10::intrusive_ptr<Exchange>& exchange, int64_t layer) {
    const at::Tensor own = own_moments(input);
    const internal::Coordinator::GatheredRows shared =
        exchange->ranks->coordinator().all_gather_row(Operation::kForward, layer, own);
    // A rank with a non-finite input spoils only its own batch.
    const at::Tensor rows =
        internal::all_finite(own) ? shared.rows.index({shared.rows.isfinite().all(1)}) : own.unsqueeze(0);
    const at::Tensor counts = rows.narrow(1, 0, 1);
    const at::Tensor means = rows.narrow(1, 1, input.size(1));
    const at::Tensor variances = rows.narrow(1, 1 + input.size(1), input.size(1));
    exchange->round = shared.round;
    exchange->count = counts.sum().item<double>();
    const at::Tensor shares = counts / std::max(exchange->count, 1.0);
    const at::Tensor mean = (shares * means).sum(0);
    const at::Tensor variance = (shares * (variances + (means - mean).square())).sum(0);
    at::Tensor moments = at::stack({mean, variance}).to(input.options());
    context->save_for_backward({input, moments});
    context->saved_data["exchange"] = c10::IValue::make_capsule(exchange);
    return moments;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "ampguard: SyncBatchNorm has no second derivatives");
    const auto& exchange = dynamic_cast<const Exchange&>(*context->saved_data["exchange"].toCapsule());
    const Tensors saved = context->get_saved_variables();
    const at::Tensor& input = saved[0];
    internal::Coordinator& requests = exchange.ranks->coordinator();
    // Each rank's loss is a mean that is weighted only afterwards. Later layers come first in backward.
    const at::Tensor own = gradients[0].to(at::kCPU, at::kDouble).reshape(-1) * requests.weight();
    const at::Tensor sum = requests.all_gather_row(Operation::kBackward, -exchange.round, own).rows.sum(0);
    const at::Tensor each =
        (sum / (requests.weight() * std::max(exchange.count, 1.0))).view({2, -1}).to(input.options());
    const std::vector<int64_t> shape = shape_of_channels(input);
    return {each[0].view(shape) + (input - saved[1][0].view(shape)) * (2 * each[1].view(shape)), {}, {}};
  }
};

}  // namespace

SyncBatchNormImpl::SyncBatchNormImpl(const torch::nn::BatchNormOptions& given, std::shared_ptr<Ranks> ranks)
    : BatchNormImplBase(given), ranks_(std::move(ranks)) {}

void SyncBatchNormImpl::check_shape(const at::Tensor& input) const {
  TORCH_CHECK_VALUE(input.dim() >= 2 && input.size(1) == options.num_features(), "ampguard: SyncBatchNorm has ",
                    options.num_features(), " channels on axis 1, but its input is ", input.sizes());
}

void SyncBatchNormImpl::track(const at::Tensor& mean, const at::Tensor& variance, double count) {
  if (!options.track_running_stats() || count < 2) return;
  const at::NoGradGuard no_grad;
  num_batches_tracked += 1;
  const double take = options.momentum() ? *options.momentum() : 1 / num_batches_tracked.item<double>();
  internal::overwrite_buffer(running_mean, running_mean * (1 - take) + mean * take);
  internal::overwrite_buffer(running_var, running_var * (1 - take) + variance * (take * count / (count - 1)));
}

at::Tensor SyncBatchNormImpl::forward(const at::Tensor& input) {
  if (!ranks_ || !is_training()) return BatchNormImplBase::forward(input);
  check_shape(input);
  const at::Tensor wide = internal::widened(input);
  const auto exchange = c10::make_intrusive<Exchange>(ranks_);
  const at::Tensor moments = SharedMoments::apply(wide, exchange, number_);
  track(moments[0], moments[1], exchange->count);
  const std::vector<int64_t> shape = shape_of_channels(input);
  const at::Tensor factor = (moments[1] + options.eps()).rsqrt();
  const at::Tensor scaled = (wide - moments[0].view(shape)) * (options.affine() ? factor * weight : factor).view(shape);
  return (options.affine() ? scaled + bias.view(shape) : scaled).to(input.scalar_type());
}

}  // namespace ampguard
