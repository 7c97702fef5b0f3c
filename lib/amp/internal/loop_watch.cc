#include "ampguard/amp/internal/loop_watch.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <algorithm>
#include <cmath>

#include "ampguard/base/internal/device.h"

namespace ampguard::internal {
namespace {

constexpr std::string_view kNotScaled =
    "these gradients are being divided by the loss scale, but none came from a loss that scale() returned. Call "
    "scaler.scale(loss).backward(), or the step will be far too small.";
constexpr std::string_view kSteppedOnAgain =
    "an earlier iteration has already stepped on these gradients, and no backward pass has added to them since. Call "
    "zero_grad() in an iteration that has no loss, or they are applied again.";
constexpr std::string_view kClippedWhileScaled =
    "a gradient was made smaller after backward(), while it still carried the loss scale. If that was clipping, call "
    "unscale() before it, or the step will be far too small.";
constexpr std::string_view kStatisticsSpoilt =
    "a loss that came through BatchNorm was not finite. The step is skipped, but the running statistics may now be "
    "NaN, "
    "and a scaler cannot put them back. A Trainer does.";
constexpr std::string_view kStalled =
    "step after step has non-finite gradients with the loss scale at its floor, so none is applied. Scaling is not the "
    "cause: look at the data and the model. A StepResult's applied() throws StalledError for this.";

// A loop that clips too early does so in every iteration. This many get past the overflows at the start of a run.
constexpr int64_t kSampledIterations = 32;

bool can_be_sampled(const at::Tensor& gradient) {
  return gradient.defined() && gradient.layout() == at::kStrided && gradient.numel() > 0;
}

at::Tensor largest_element(const at::Tensor& gradient) {
  keep_for_stream(gradient, current_stream(gradient.device()));
  return at::linalg_vector_norm(gradient.detach(), HUGE_VAL);
}

}  // namespace

void LoopWatch::before_backward(const at::Tensor& loss, const std::vector<GraphNode>& graph) {
  const auto is_batch_norm = [](const GraphNode& node) { return node.name().find("BatchNorm") != std::string::npos; };
  if (std::ranges::none_of(graph, is_batch_norm)) return;
  advisor_.advise_if(loss.detach().isfinite().all().logical_not(), kStatisticsSpoilt);
}

void LoopWatch::after_backward(const Tensors& leaves) {
  const std::scoped_lock lock(autograd_threads_);
  sample_.reset();
  if (updates_ >= kSampledIterations) return;
  const auto leaf = std::ranges::find_if(leaves, [](const at::Tensor& each) { return can_be_sampled(each.grad()); });
  if (leaf != leaves.end()) sample_ = Sample{.parameter = WeakTensor(*leaf), .largest = largest_element(leaf->grad())};
}

void LoopWatch::before_unscaling(const GradientLedger::Survey& gradients, bool scales) {
  const std::scoped_lock lock(autograd_threads_);
  const std::optional<Sample> sample = std::exchange(sample_, {});
  if (gradients.any_known && gradients.all_are_spent) advisor_.advise(kSteppedOnAgain);
  if (!scales) return;
  if (gradients.any_gradient && !gradients.any_known) advisor_.advise(kNotScaled);
  if (!sample) return;
  const at::Tensor parameter = sample->parameter.lock();
  if (!parameter.defined() || !can_be_sampled(parameter.grad())) return;
  if (parameter.grad().device() != sample->largest.device()) return;
  keep_for_stream(sample->largest, current_stream(sample->largest.device()));
  const at::Tensor now = largest_element(parameter.grad());
  // One that is all zeros now has been cleared, and an overflow may have been replaced.
  advisor_.advise_if((now > 0) & (now < sample->largest) & sample->largest.isfinite(), kClippedWhileScaled);
}

void LoopWatch::after_update(const Scaling& scaling) {
  const std::scoped_lock lock(autograd_threads_);
  if (++updates_ % scaling.max_overflows_at_floor == 0) {
    advisor_.advise_if(scaling.scale->next_floor_streak() >= scaling.max_overflows_at_floor, kStalled);
  }
  advisor_.catch_up();
}

}  // namespace ampguard::internal
