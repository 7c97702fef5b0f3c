#include "ampguard/amp/internal/scaled_backward.h"

#include <ATen/TensorOperators.h>
#include <c10/core/GradMode.h>

#include "ampguard/amp/internal/anomaly_mode.h"
#include "ampguard/amp/internal/unscaling_pass.h"
#include "ampguard/optim/internal/gradient_state.h"

namespace ampguard::internal {
namespace {

// A gradient that is part scaled and part not cannot be divided.
void check_all_scaled(const std::vector<GraphNode>& behind, const std::unordered_set<const void*>& multiplies) {
  std::unordered_set<const void*> scaled;
  bool is_mixed = false;
  for (const GraphNode& node : behind) is_mixed = is_mixed || multiplies.contains(node.node);
  if (ThisPass::size() > behind.size()) {
    for (const GraphNode& node : behind) scaled.insert(node.node);
    for (const GraphNode& node : ThisPass::nodes())
      is_mixed = is_mixed || (!scaled.contains(node.node) && !multiplies.contains(node.node) && node.leads_to(scaled));
  }
  TORCH_CHECK(
      !is_mixed,
      "ampguard: one backward pass would add up scaled and unscaled terms, or terms of different scales. Add the "
      "losses first and scale their sum, or call backward() on each.");
}

}  // namespace

struct ScaledBackward::ScaledLoss {
  GraphNode multiply;  // This node multiplies by the scale, and its hook owns the ScaledLoss.
  SharedDecision scale;
  // This fp32 scalar is finite if the loss is. It is undefined if the loss was computed from the scale.
  at::Tensor loss_flag;
  bool was_tried = false;  // Anomaly mode has already run this loss's backward pass at scale 1.
  int pass = -1;
};

at::Tensor ScaledBackward::scale(const at::Tensor& loss) {
  at::Tensor scaled = scale_->times(loss);
  const bool tried = scaled.requires_grad() && !scale_->is_always_one() && libtorch_checks_for_nan();
  if (tried) {
    refuse_capture(scale_->device(), "anomaly mode's check for NaN", "Turn it off for the capture.");
    try_backward_unscaled(loss);
  }
  const std::scoped_lock lock(mutex_);
  if (!scaled.requires_grad()) {
    if (at::GradMode::is_enabled()) scale_was_used_in_ = scale_->iteration();
    if (!scale_->is_always_one()) constant_was_scaled_in_ = scale_->iteration();
    return scaled;
  }
  at::Tensor loss_flag = scale_was_used_in_.expired() ? loss.detach() : at::Tensor();
  if (loss_flag.defined() && (loss_flag.numel() != 1 || loss_flag.scalar_type() != at::kFloat))
    loss_flag = loss_flag.abs().mul(0).sum().to(at::kFloat);
  const auto one = std::make_shared<ScaledLoss>(
      ScaledLoss{.multiply = node_of(scaled), .scale = scale_->current(), .loss_flag = loss_flag, .was_tried = tried});
  std::erase_if(losses_, [](const auto& other) { return other.expired(); });
  losses_.push_back(one);
  one->multiply.before([self = shared_from_this(), one] { self->begin_pass(one); });
  return scaled;
}

void ScaledBackward::forget_scaled_copies() {
  const std::scoped_lock lock(mutex_);
  scaled_copies_ = std::make_shared<char>();
  constant_was_scaled_in_.reset();
}

std::vector<std::shared_ptr<ScaledBackward::ScaledLoss>> ScaledBackward::claim_losses(
    const std::shared_ptr<ScaledLoss>& first) {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<ScaledLoss>> claimed;
  if (first->pass == ThisPass::id()) return claimed;
  for (const auto& weak : losses_) {
    const std::shared_ptr<ScaledLoss> other = weak.lock();
    if (other == first || (other && other->scale == first->scale && ThisPass::has(other->multiply)))
      claimed.emplace_back(other)->pass = ThisPass::id();
  }
  return claimed;
}

void ScaledBackward::begin_pass(const std::shared_ptr<ScaledLoss>& first) {
  const std::vector<std::shared_ptr<ScaledLoss>> losses = claim_losses(first);
  if (losses.empty()) return;
  std::vector<GraphNode> multiplies;
  std::unordered_set<const void*> multiply_nodes;
  at::Tensor loss_flag = first->loss_flag;
  for (const auto& loss : losses) {
    multiply_nodes.insert(multiplies.emplace_back(loss->multiply).node);
    if (loss->was_tried) suspend_nan_check_for_this_pass();
    if (loss == first || !loss_flag.defined()) continue;
    const at::Tensor& other = loss->loss_flag;
    loss_flag = other.defined() ? loss_flag.mul(0) + other.to(loss_flag.device()) : other;
  }
  const std::vector<GraphNode> graph = graph_behind_nodes(multiplies);
  if (std::ranges::none_of(graph,
                           [](const GraphNode& node) { return node.leaf().defined() && ThisPass::runs(node); })) {
    // This is autograd::grad(), which hands its results to the program as they are.
    const std::scoped_lock lock(mutex_);
    scale_was_used_in_ = scale_->iteration();
    if (scale_->is_always_one()) return;
    for (const at::Tensor& leaf : leaves_of(graph))
      GradientState::of(leaf)->record_scaled_copy(leaf.grad(), scaled_copies_);
    return;
  }
  before_each_();
  if (!scale_->is_always_one()) check_all_scaled(graph, multiply_nodes);
  unscale_this_pass(graph, {.unscaler = unscaler_, .scale = first->scale->next_scale(), .loss = loss_flag});
}

}  // namespace ampguard::internal
