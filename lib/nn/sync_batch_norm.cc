#include "ampguard/nn/sync_batch_norm.h"

#include <torch/csrc/autograd/custom_function.h>

#include "ampguard/core/internal/modules.h"
#include "ampguard/core/internal/precision.h"
#include "ampguard/core/internal/snapshots.h"
#include "ampguard/distributed/internal/coordinator.h"
#include "ampguard/distributed/ranks.h"

namespace ampguard {
namespace {

using Operation = internal::Coordinator::Operation;

using GatheredRows = internal::Coordinator::GatheredRows;

// A layer may have run several times, so the exchange is the one in which this rank's row was nearest to `own`. A rank
// whose gradient was not finite has a failure of its own, and is left out so that this batch is not blamed for it.
GatheredRows recorded_rows(const internal::ReplayMode& replay, bool in_backward, int64_t subject,
                           const at::Tensor& own) {
  std::optional<std::pair<double, const internal::SharedStatistics*>> nearest;
  for (const internal::SharedStatistics& each : replay.statistics) {
    if (each.in_backward != in_backward || each.subject != subject || each.rows.size(1) != own.numel()) continue;
    const auto distance = (each.rows[replay.rank] - own).nan_to_num().abs().sum().item<double>();
    if (!nearest || distance < nearest->first) nearest = {distance, &each};
  }
  if (!nearest) return {.round = 0, .rows = own.unsqueeze(0)};
  const at::Tensor& recorded = nearest->second->rows;
  const at::Tensor rows = in_backward ? recorded.nan_to_num(0, 0, 0) * replay.scale_factor : recorded.clone();
  rows[replay.rank].copy_(own);
  return {.round = nearest->second->round, .rows = rows};
}

struct MomentsContext : torch::CustomClassHolder {
  explicit MomentsContext(std::shared_ptr<Ranks> between) : ranks(std::move(between)) {}

  GatheredRows all_gather(Operation operation, int64_t subject, const at::Tensor& own) const {
    const internal::ReplayMode* replay = internal::ReplayMode::current();
    return replay != nullptr ? recorded_rows(*replay, operation == Operation::kBackward, subject, own)
                             : ranks->coordinator().all_gather_row(operation, subject, own);
  }
  double weight() const {
    const internal::ReplayMode* replay = internal::ReplayMode::current();
    return replay != nullptr ? replay->weight : ranks->coordinator().weight();
  }

  std::shared_ptr<Ranks> ranks;
  int64_t round = 0;
  double count = 0;
};

std::vector<int64_t> shape_of_channels(const at::Tensor& input) {
  std::vector<int64_t> shape(input.dim(), 1);
  shape[1] = input.size(1);
  return shape;
}

// Returns the count, and then each channel's mean and variance, in fp64 on the CPU.
at::Tensor own_moments(const at::Tensor& input) {
  if (input.numel() == 0) return at::zeros({1 + (2 * input.size(1))}, at::kDouble);
  std::vector<int64_t> axes = {0};
  for (int64_t axis = 2; axis < input.dim(); ++axis) axes.push_back(axis);
  const auto [variance, mean] = at::var_mean(input, at::IntArrayRef(axes), /*unbiased=*/false);
  return at::cat(
      {at::full({1}, input.numel() / input.size(1), at::kDouble), at::cat({mean, variance}).to(at::kCPU, at::kDouble)});
}

// AllRankMoments maps this rank's input to the mean and variance over all ranks, as the two rows of one tensor.
struct AllRankMoments : torch::autograd::Function<AllRankMoments> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const c10::intrusive_ptr<MomentsContext>& sync, int64_t layer) {
    const at::Tensor own = own_moments(input);
    const GatheredRows shared = sync->all_gather(Operation::kForward, layer, own);
    // A rank with a non-finite input spoils only its own batch.
    const at::Tensor rows =
        internal::all_finite(own) ? shared.rows.index({shared.rows.isfinite().all(1)}) : own.unsqueeze(0);
    const at::Tensor counts = rows.narrow(1, 0, 1);
    const at::Tensor means = rows.narrow(1, 1, input.size(1));
    const at::Tensor variances = rows.narrow(1, 1 + input.size(1), input.size(1));
    sync->round = shared.round;
    sync->count = counts.sum().item<double>();
    const at::Tensor shares = counts / std::max(sync->count, 1.0);
    const at::Tensor mean = (shares * means).sum(0);
    const at::Tensor variance = (shares * (variances + (means - mean).square())).sum(0);
    at::Tensor moments = at::stack({mean, variance}).to(input.options());
    context->save_for_backward({input, moments});
    context->saved_data["sync"] = c10::IValue::make_capsule(sync);
    return moments;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "ampguard: SyncBatchNorm has no second derivatives");
    const auto& sync = dynamic_cast<const MomentsContext&>(*context->saved_data["sync"].toCapsule());
    const Tensors saved = context->get_saved_variables();
    const at::Tensor& input = saved[0];
    // Each rank's loss is a mean that is weighted only afterwards. Later layers come first in backward.
    const at::Tensor own = gradients[0].to(at::kCPU, at::kDouble).reshape(-1) * sync.weight();
    const at::Tensor sum = sync.all_gather(Operation::kBackward, -sync.round, own).rows.sum(0);
    const at::Tensor each = (sum / (sync.weight() * std::max(sync.count, 1.0))).view({2, -1}).to(input.options());
    const std::vector<int64_t> shape = shape_of_channels(input);
    return {each[0].view(shape) + (input - saved[1][0].view(shape)) * (2 * each[1].view(shape)), {}, {}};
  }
};

}  // namespace

std::vector<SyncBatchNormImpl*> internal::number_sync_batch_norms(torch::nn::Module& model) {
  std::vector<SyncBatchNormImpl*> layers;
  for (torch::nn::Module* module : all_modules(model)) {
    auto* layer = module->as<SyncBatchNorm>();
    if (layer == nullptr) continue;
    layer->set_number(std::ssize(layers));
    layers.push_back(layer);
  }
  return layers;
}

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
  const double momentum = options.momentum() ? *options.momentum() : 1 / num_batches_tracked.item<double>();
  internal::overwrite_buffer(running_mean, running_mean * (1 - momentum) + mean * momentum);
  internal::overwrite_buffer(running_var, running_var * (1 - momentum) + variance * (momentum * count / (count - 1)));
}

at::Tensor SyncBatchNormImpl::forward(const at::Tensor& input) {
  const internal::ReplayMode* replay = internal::ReplayMode::current();
  const bool has_other_ranks = replay != nullptr ? !replay->statistics.empty() : ranks_ != nullptr;
  if (!has_other_ranks || !is_training()) return BatchNormImplBase::forward(input);
  check_shape(input);
  const at::Tensor wide = internal::widened(input);
  const auto sync = c10::make_intrusive<MomentsContext>(ranks_);
  const at::Tensor moments = AllRankMoments::apply(wide, sync, number_);
  track(moments[0], moments[1], sync->count);
  const std::vector<int64_t> shape = shape_of_channels(input);
  const at::Tensor factor = (moments[1] + options.eps()).rsqrt();
  const at::Tensor scaled = (wide - moments[0].view(shape)) * (options.affine() ? factor * weight : factor).view(shape);
  return (options.affine() ? scaled + bias.view(shape) : scaled).to(input.scalar_type());
}

}  // namespace ampguard
