#include "ampguard/amp/internal/scaled_backward.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <unordered_map>

#include "ampguard/amp/internal/anomaly_mode.h"
#include "ampguard/base/internal/precision.h"
#include "ampguard/step/internal/gradient_state.h"

namespace ampguard::internal {
namespace {

// A gradient that is part scaled and part not cannot be divided.
void check_all_scaled(const std::vector<GraphNode>& behind, const std::unordered_set<const void*>& scalings) {
  std::unordered_set<const void*> scaled;
  bool is_mixed = false;
  for (const GraphNode& node : behind) is_mixed = is_mixed || scalings.contains(node.node);
  if (ThisPass::size() > behind.size()) {
    for (const GraphNode& node : behind) scaled.insert(node.node);
    for (const GraphNode& node : ThisPass::nodes())
      is_mixed = is_mixed || (!scaled.contains(node.node) && !scalings.contains(node.node) && node.leads_to(scaled));
  }
  TORCH_CHECK(
      !is_mixed,
      "ampguard: one backward pass would add up scaled and unscaled terms, or terms of different scales. Add the "
      "losses first and scale their sum, or call backward() on each.");
}

}  // namespace

struct ScaledBackward::ScaledLoss {
  GraphNode scaling;  // the node that multiplies by the scale, and owns this
  SharedVerdict scale;
  at::Tensor verdict_on_loss;  // an fp32 scalar that is finite if the loss is; undefined if the loss used the scale
  bool was_tried = false;      // by anomaly mode, at scale 1
  int pass = -1;
};

class ScaledBackward::Pass : public std::enable_shared_from_this<Pass> {
 public:
  Pass(std::shared_ptr<ScaledBackward> owner, at::Tensor scale, at::Tensor loss)
      : owner_(std::move(owner)), scale_(std::move(scale)), loss_(std::move(loss)) {}

  void watch(const std::vector<GraphNode>& graph) {
    for (const GraphNode& node : graph) {
      if (node.leaf().defined()) node.divert(diversion_);
      if (node.is_custom_function()) watch_nested_passes(node);
    }
  }
  void end() { owner_->unscaler_.add(std::move(gradients_), scale_, loss_); }

 private:
  // A reentrant checkpoint runs a pass of its own, and reads the gradients of that pass's inputs. So the leaves there
  // get their scaled gradients, and give them up when the function has returned.
  struct Nested {
    std::mutex mutex;
    std::unordered_map<const void*, ScaledGradient> earlier;
    std::shared_ptr<GraphNode::Diversion> set_aside = std::make_shared<GraphNode::Diversion>(
        GraphNode::Diversion{.before_node = [this](const GraphNode& node, const at::Tensor& gradient) {
          const std::scoped_lock lock(mutex);
          const at::Tensor leaf = node.leaf();
          if (earlier.try_emplace(identity_of(leaf), ScaledGradient{leaf, leaf.grad()}).second)
            leaf.mutable_grad().reset();
          return gradient;
        }});

    Nested() = default;
    Nested(const Nested&) = delete;
    Nested& operator=(const Nested&) = delete;
    ~Nested() { take_back(); }
    std::vector<ScaledGradient> take_back() {
      std::vector<ScaledGradient> made;
      for (auto& [identity, before] : std::exchange(earlier, {}))
        made.push_back({before.leaf, std::exchange(before.leaf.mutable_grad(), before.values)});
      return made;
    }
  };

  void watch_nested_passes(const GraphNode& function) {
    const std::weak_ptr<Nested> nested = nested_.emplace_back(std::make_shared<Nested>());
    function.before([nested] {
      if (nested.expired()) return;
      ThisPass::when_one_is_nested([nested] {
        const std::shared_ptr<Nested> alive = nested.lock();
        for (const GraphNode& node : ThisPass::nodes()) {
          if (alive && node.leaf().defined()) node.divert(alive->set_aside);
        }
      });
    });
    function.after([nested, weak = weak_from_this()](const auto&... /*tensors*/) {
      const std::shared_ptr<Pass> pass = weak.lock();
      for (ScaledGradient& made : pass ? nested.lock()->take_back() : std::vector<ScaledGradient>()) {
        // The function's own copies of its inputs end here.
        if (made.leaf.use_count() > 1 && made.values.defined()) pass->keep(std::move(made));
      }
    });
  }

  // A hook may clip, so it gets true units, and an inf that it clips away still counts. It may mend a NaN on purpose.
  at::Tensor show_to_hooks(const GraphNode& node, const at::Tensor& gradient) {
    if (gradient.layout() != at::kStrided) return gradient;
    const at::Tensor zero = at::zeros({}, gradient.options().dtype(at::kFloat));
    const std::scoped_lock lock(mutex_);
    infinities_[node.node] = zero.masked_fill(gradient.detach().isinf().any(), NAN);
    return widened(gradient) / scale_.to(gradient.device());
  }

  at::Tensor take(const GraphNode& node, at::Tensor gradient) {
    std::unique_lock lock(mutex_);
    if (const auto shown = infinities_.extract(node.node))
      gradient = (gradient * scale_.to(gradient.device())) + shown.mapped();
    lock.unlock();
    // A hook after the node, such as a gradient reducer's, reads the leaf's gradient at once.
    if (node.has_watchers()) {
      owner_->unscaler_.add({{node.leaf(), std::move(gradient)}}, scale_, loss_);
    } else {
      keep({node.leaf(), std::move(gradient)});
    }
    return {};
  }

  void keep(ScaledGradient gradient) {
    const std::scoped_lock lock(mutex_);
    const auto [place, is_new] = places_.try_emplace(identity_of(gradient.leaf), gradients_.size());
    if (is_new) {
      gradients_.push_back(std::move(gradient));
      return;
    }
    at::Tensor& so_far = gradients_[place->second].values;
    so_far = so_far.is_sparse() ? widened(gradient.values) + widened(so_far) : widened(so_far) + gradient.values;
  }

  std::shared_ptr<ScaledBackward> owner_;
  at::Tensor scale_;
  at::Tensor loss_;
  std::mutex mutex_;
  std::vector<ScaledGradient> gradients_;
  std::unordered_map<const void*, size_t> places_;
  std::vector<std::shared_ptr<Nested>> nested_;
  std::unordered_map<const void*, at::Tensor> infinities_;  // for each hooked leaf: NaN if it had any, and otherwise 0
  std::shared_ptr<GraphNode::Diversion> diversion_ = std::make_shared<GraphNode::Diversion>(GraphNode::Diversion{
      .before_node = std::bind_front(&Pass::take, this), .before_hooks = std::bind_front(&Pass::show_to_hooks, this)});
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
  at::Tensor verdict = scale_was_used_in_.expired() ? loss.detach() : at::Tensor();
  if (verdict.defined() && (verdict.numel() != 1 || verdict.scalar_type() != at::kFloat))
    verdict = verdict.abs().mul(0).sum().to(at::kFloat);
  const auto one = std::make_shared<ScaledLoss>(
      ScaledLoss{.scaling = node_of(scaled), .scale = scale_->cell(), .verdict_on_loss = verdict, .was_tried = tried});
  std::erase_if(losses_, [](const auto& other) { return other.expired(); });
  losses_.push_back(one);
  one->scaling.before([self = shared_from_this(), one] { self->begin_pass(one); });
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
    if (other == first || (other && other->scale == first->scale && ThisPass::has(other->scaling)))
      claimed.emplace_back(other)->pass = ThisPass::id();
  }
  return claimed;
}

void ScaledBackward::begin_pass(const std::shared_ptr<ScaledLoss>& first) {
  const std::vector<std::shared_ptr<ScaledLoss>> losses = claim_losses(first);
  if (losses.empty()) return;
  std::vector<GraphNode> scalings;
  std::unordered_set<const void*> scaling_nodes;
  at::Tensor verdict = first->verdict_on_loss;
  for (const auto& loss : losses) {
    scaling_nodes.insert(scalings.emplace_back(loss->scaling).node);
    if (loss->was_tried) quieten_this_backward_pass();
    if (loss == first || !verdict.defined()) continue;
    const at::Tensor& other = loss->verdict_on_loss;
    verdict = other.defined() ? verdict.mul(0) + other.to(verdict.device()) : other;
  }
  const std::vector<GraphNode> graph = graph_behind_nodes(scalings);
  if (std::ranges::none_of(graph,
                           [](const GraphNode& node) { return node.leaf().defined() && ThisPass::runs(node); })) {
    // This is autograd::grad(), which hands its results to the program as they are.
    const std::scoped_lock lock(mutex_);
    scale_was_used_in_ = scale_->iteration();
    if (scale_->is_always_one()) return;
    for (const at::Tensor& leaf : leaves_of(graph))
      GradientState::of(leaf)->note_scaled_copy(leaf.grad(), scaled_copies_);
    return;
  }
  before_each_();
  if (!scale_->is_always_one()) check_all_scaled(graph, scaling_nodes);
  const auto pass = std::make_shared<Pass>(shared_from_this(), first->scale->next_scale(), verdict);
  pass->watch(graph);
  at_end_of_backward([pass] { pass->end(); });
}

}  // namespace ampguard::internal
