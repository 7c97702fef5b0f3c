#include "ampguard/amp/internal/unscaling_pass.h"

#include <ATen/TensorOperators.h>

#include <unordered_map>

#include "ampguard/core/internal/precision.h"

namespace ampguard::internal {
namespace {

class UnscalingPass : public std::enable_shared_from_this<UnscalingPass> {
 public:
  explicit UnscalingPass(UnscalingPlan plan) : plan_(std::move(plan)) {}

  void watch(const std::vector<GraphNode>& graph) {
    for (const GraphNode& node : graph) {
      if (watches(node)) node.divert(diversion_);
      if (node.is_custom_function()) watch_nested_passes(node);
    }
  }
  void end() { add_to_leaves(std::move(gradients_)); }

 private:
  bool is_unscaled(const GraphNode& node) const {
    const at::Tensor leaf = node.leaf();
    return leaf.defined() && !plan_.left_scaled.contains(identity_of(leaf));
  }
  bool watches(const GraphNode& node) const { return is_unscaled(node) || node.has_user_hooks(); }
  void add_to_leaves(std::vector<ScaledGradient> gradients) const {
    if (plan_.unscaler) plan_.unscaler->add(std::move(gradients), plan_.scale, plan_.loss);
  }

  // A reentrant checkpoint runs a pass of its own, and reads the gradients of that pass's inputs. So the leaves there
  // get their scaled gradients, and give them up when the function has returned.
  struct Nested {
    std::mutex mutex;
    std::unordered_map<const void*, ScaledGradient> earlier;
    std::shared_ptr<GraphNode::Diversion> set_aside;

    explicit Nested(UnscalingPass* pass) {
      const auto before_node = [this, pass](const GraphNode& node, const at::Tensor& gradient) {
        const std::scoped_lock lock(mutex);
        const at::Tensor leaf = node.leaf();
        if (pass->is_unscaled(node) && earlier.try_emplace(identity_of(leaf), ScaledGradient{leaf, leaf.grad()}).second)
          leaf.mutable_grad().reset();
        return pass->take_from_hooks(node, gradient, /*restores_type=*/true);
      };
      set_aside = std::make_shared<GraphNode::Diversion>(
          GraphNode::Diversion{.before_node = before_node, .before_hooks = pass->diversion_->before_hooks});
    }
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
    const std::weak_ptr<Nested> nested = nested_.emplace_back(std::make_shared<Nested>(this));
    function.before([nested, weak = weak_from_this()] {
      if (nested.expired()) return;
      ThisPass::when_one_is_nested([nested, weak] {
        const std::shared_ptr<UnscalingPass> pass = weak.lock();
        for (const GraphNode& node : ThisPass::nodes()) {
          if (pass && pass->watches(node) && ThisPass::runs(node)) node.divert(nested.lock()->set_aside);
        }
      });
    });
    function.after([nested, weak = weak_from_this()](const auto&... /*tensors*/) {
      const std::shared_ptr<UnscalingPass> pass = weak.lock();
      for (ScaledGradient& made : pass ? nested.lock()->take_back() : std::vector<ScaledGradient>()) {
        // The function's own copies of its inputs end here.
        if (made.leaf.use_count() > 1 && made.values.defined()) pass->keep(std::move(made));
      }
    });
  }

  // A hook may clip, so it gets the unscaled gradient, and an inf that it clips away still counts as an overflow. A NaN
  // does not, because a hook may mend it on purpose.
  at::Tensor show_to_hooks(const GraphNode& node, const at::Tensor& gradient) {
    const at::Tensor scale = plan_.scale.to(gradient.device());
    const at::Tensor overflowed = stored_numbers(gradient).isinf().any();
    const std::scoped_lock lock(mutex_);
    shown_[node.node] = {.factor_back = scale.masked_fill(overflowed, NAN), .type = gradient.scalar_type()};
    return map_numbers(widened(gradient), [&](const at::Tensor& numbers) { return numbers / scale; });
  }

  // A leaf's node adds up only gradients of the type that it was sent, but the unscaler takes wide ones too.
  at::Tensor take_from_hooks(const GraphNode& node, at::Tensor gradient, bool restores_type) {
    std::unique_lock lock(mutex_);
    const auto shown = shown_.extract(node.node);
    lock.unlock();
    if (!shown) return gradient;
    gradient = map_numbers(gradient, [&](const at::Tensor& numbers) { return numbers * shown.mapped().factor_back; });
    return restores_type ? gradient.to(shown.mapped().type) : gradient;
  }

  at::Tensor take(const GraphNode& node, at::Tensor gradient) {
    const bool stays_scaled = !is_unscaled(node);
    gradient = take_from_hooks(node, std::move(gradient), /*restores_type=*/stays_scaled);
    if (stays_scaled) return gradient;
    // A hook after the node, such as a gradient reducer's, reads the leaf's gradient at once.
    if (node.has_watchers()) {
      add_to_leaves({{node.leaf(), std::move(gradient)}});
    } else {
      keep({node.leaf(), std::move(gradient)});
    }
    return {};
  }

  void keep(ScaledGradient gradient) {
    const std::scoped_lock lock(mutex_);
    const auto [place, is_new] = index_of_leaf_.try_emplace(identity_of(gradient.leaf), gradients_.size());
    if (is_new) {
      gradients_.push_back(std::move(gradient));
      return;
    }
    at::Tensor& so_far = gradients_[place->second].values;
    so_far = so_far.is_sparse() ? widened(gradient.values) + widened(so_far) : widened(so_far) + gradient.values;
  }

  struct ShownToHooks {
    at::Tensor factor_back;  // The factor is the scale, or NaN if the gradient had overflowed.
    at::ScalarType type = at::kFloat;
  };

  UnscalingPlan plan_;
  std::mutex mutex_;
  std::vector<ScaledGradient> gradients_;
  std::unordered_map<const void*, size_t> index_of_leaf_;
  std::vector<std::shared_ptr<Nested>> nested_;
  std::unordered_map<const void*, ShownToHooks> shown_;
  std::shared_ptr<GraphNode::Diversion> diversion_ = std::make_shared<GraphNode::Diversion>(
      GraphNode::Diversion{.before_node = std::bind_front(&UnscalingPass::take, this),
                           .before_hooks = std::bind_front(&UnscalingPass::show_to_hooks, this)});
};

}  // namespace

void unscale_this_pass(const std::vector<GraphNode>& graph, UnscalingPlan plan) {
  const auto pass = std::make_shared<UnscalingPass>(std::move(plan));
  pass->watch(graph);
  at_end_of_backward([pass] { pass->end(); });
}

}  // namespace ampguard::internal
