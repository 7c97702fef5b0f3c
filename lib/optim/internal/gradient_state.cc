#include "ampguard/optim/internal/gradient_state.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "ampguard/core/internal/device_access.h"
#include "ampguard/core/internal/precision.h"

namespace ampguard::internal {
namespace {

int64_t writes_to(const at::Tensor& gradient) {
  return gradient.defined() && !gradient.is_inference() ? version_of(gradient) : 0;
}

}  // namespace

std::shared_ptr<GradientState> GradientState::of(const at::Tensor& leaf) {
  return std::static_pointer_cast<GradientState>(
      watcher_of(leaf, []() -> std::shared_ptr<LeafWatcher> { return std::make_shared<GradientState>(); }));
}

void GradientState::remember(const at::Tensor& gradient) {
  if (!seen_.is(gradient)) seen_ = WeakTensor(gradient);
  version_ = writes_to(gradient);
}

void GradientState::forget_origin() {
  spent_by_.clear();
  count_ = 1;
  // A replay of a graph makes the gradient again in the same way, unseen by the host.
  if (backward_graphs_.any_alive()) return;
  found_inf_.count = 0;
  scale_.reset();
  lacks_scale_ = false;
}

bool GradientState::notice_writes(const at::Tensor& gradient) {
  if (std::exchange(is_new_from_backward_, false) && gradient.defined()) remember(gradient);
  const bool is_replaced = !gradient.defined() || !seen_.is(gradient);
  const bool is_written = is_replaced || version_ != writes_to(gradient);
  if (iteration_of_count_.expired() && (is_written || backward_graphs_.any_alive())) count_ = 1;
  if (is_replaced) {
    is_from_backward_ = false;
    backward_graphs_ = step_graphs_ = {};
    made_in_capture_ = 0;
  }
  if (!is_written) return false;
  // Before a step, a write may be clipping, which keeps the gradient's origin. After a step, a write makes a new
  // gradient.
  if (!spent_by_.empty() || !gradient.defined()) {
    const double count = is_replaced ? 1 : count_;
    forget_origin();
    count_ = count;
  }
  may_be_scaled_copy_ = gradient.defined() && !scaled_copy_.expired();
  remember(gradient);
  return true;
}

bool GradientState::begin_sum(const at::Tensor& sum, at::Device device) {
  const uint64_t capture = capture_on(device);
  TORCH_CHECK(capture == 0 || spent_by_.empty() || capture == spent_in_capture_,
              "ampguard: a backward pass onto gradients that a step has used cannot be captured in a CUDA graph. Call "
              "zero_grad() before it.");
  // A replay may have written the gradient since the step that spent it.
  const bool adds = sum.defined() && (spent_by_.empty() || (capture == 0 && backward_graphs_.any_alive()));
  if (!adds) forget_origin();
  spent_by_.clear();
  count_ = 1;
  is_from_backward_ = true;
  if (!sum.defined()) made_in_capture_ = capture;
  if (capture != 0) backward_graphs_.add_captured(device);
  return adds;
}

bool GradientState::is_pinned(const at::Tensor& gradient) const {
  const uint64_t capture = capture_on(gradient.device());
  return capture != 0 ? capture != made_in_capture_ : backward_graphs_.any_alive() || step_graphs_.any_alive();
}

void GradientState::refuse_widening_if_pinned(const at::Tensor& gradient) const {
  TORCH_CHECK(!is_narrow(gradient.scalar_type()) || !is_pinned(gradient), "ampguard: a CUDA graph needs this ",
              gradient.scalar_type(),
              " gradient to stay where it is, so it cannot be summed or divided in fp32. Before the capture, set it to "
              "none with zero_grad(), or let a pass through GradScaler::scale() make it fp32.");
}

void GradientState::widen(at::Tensor& gradient) {
  if (!gradient.defined() || !is_narrow(gradient.scalar_type())) return;
  refuse_widening_if_pinned(gradient);
  // The earlier pass may have run on another stream, whose pool is about to get the narrow gradient's memory back.
  for (const at::Tensor& part :
       gradient.is_sparse() ? Tensors{unmerged_indices(gradient), unmerged_values(gradient)} : Tensors{gradient}) {
    record_stream(part, current_stream(gradient.device()));
  }
  gradient = widened(gradient);
  remember(gradient);
}

std::shared_ptr<void> GradientState::keep_sums_wide() {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<void> token = wide_sums_.lock();
  if (!token) wide_sums_ = token = std::make_shared<char>();
  return token;
}

void GradientState::before_sum(at::Tensor& sum, const at::Tensor& addend) {
  const std::scoped_lock lock(mutex_);
  const bool is_written = notice_writes(sum);
  // Autograd adds to a gradient in that gradient's type, and in bf16 256 + 1 is 256. A gradient that the program has
  // cleared for a graph to read has to stay in place, so it takes its first addend without being widened.
  const bool stays = sum.defined() && is_written && capture_on(addend.device()) == 0 && is_pinned(sum);
  if (!wide_sums_.expired() && !stays) widen(sum);
  if (!begin_sum(sum, addend.device()) && sum.defined()) {
    if (sum.layout() == at::kStrided && !sum.requires_grad()) {
      sum.zero_();
    } else {
      sum.reset();
    }
  }
  lacks_scale_ = lacks_scale_ || ThisPass::has_fp16();
  may_be_scaled_copy_ = !scaled_copy_.expired();
  is_new_from_backward_ = !sum.defined() || sum.layout() != at::kStrided || at::GradMode::is_enabled();
  version_ = writes_to(sum) + 1;
}

bool GradientState::begin_scaled_sum(at::Tensor& sum, at::Device device, const std::shared_ptr<LossScale>& scale) {
  const std::scoped_lock lock(mutex_);
  const bool was_set_by_hand = sum.defined() && (may_be_scaled_copy_ || (!is_new_from_backward_ && !seen_.is(sum)));
  notice_writes(sum);
  // A gradient penalty's inner gradient has served its purpose by now.
  if (!was_set_by_hand) scaled_copy_.reset();
  widen(sum);
  const bool adds = begin_sum(sum, device);
  scale_ = scale;
  return adds;
}

void GradientState::end_scaled_sum(const at::Tensor& sum) {
  const std::scoped_lock lock(mutex_);
  remember(sum);
}

void GradientState::record_scaled_copy(const at::Tensor& gradient, const std::shared_ptr<void>& token) {
  const std::scoped_lock lock(mutex_);
  notice_writes(gradient);
  may_be_scaled_copy_ = may_be_scaled_copy_ && !scaled_copy_.expired();
  scaled_copy_ = token;
}

bool GradientState::is_ready_for_step(const at::Tensor& gradient, uint64_t optimizer, const std::string& name,
                                      bool allows_unscaled_fp16) {
  const std::scoped_lock lock(mutex_);
  notice_writes(gradient);
  if (!gradient.defined()) return false;
  if (std::ranges::count(spent_by_, optimizer) > 0 && !backward_graphs_.any_alive() &&
      capture_on(gradient.device()) == 0) {
    TORCH_CHECK(is_from_backward_, "ampguard: the gradient of '", name,
                "' was set by hand and has already been stepped on, and no write to it has been seen since. If it is "
                "spent, call zero_grad(). A write through data() or a pointer cannot be seen, so follow that with "
                "`weight.mutable_grad() = weight.grad().detach()`.");
    return false;
  }
  // A write through data() does not show, so only a scaled pass vouches for the gradient.
  TORCH_CHECK(scaled_copy_.expired() || (!may_be_scaled_copy_ && !scale_.expired()), "ampguard: the gradient of '",
              name,
              "' was written after autograd::grad() went through scale(), whose result still carries the loss scale. "
              "Pass that result through the scaler's unscaled() first.");
  TORCH_CHECK(!lacks_scale_ || allows_unscaled_fp16, "ampguard: the gradient of '", name,
              "' came through fp16 with no loss scale, where values below 3e-8 become zero. Call "
              "scaler.scale(loss).backward(), or use bf16. To train with no scale all the same, use a GradScaler with "
              "enabled = false.");
  return true;
}

bool GradientState::is_unspent(const at::Tensor& gradient, uint64_t optimizer) {
  const std::scoped_lock lock(mutex_);
  notice_writes(gradient);
  return gradient.defined() && std::ranges::count(spent_by_, optimizer) == 0;
}

void GradientState::record_count(const at::Tensor& gradient, double count, const std::weak_ptr<void>& iteration) {
  const std::scoped_lock lock(mutex_);
  remember(gradient);
  count_ = count;
  iteration_of_count_ = iteration;
}

void GradientState::spend(const at::Tensor& gradient, uint64_t optimizer) {
  const std::scoped_lock lock(mutex_);
  remember(gradient);
  scaled_copy_.reset();
  spent_in_capture_ = capture_on(gradient.device());
  if (spent_in_capture_ != 0) {
    // This graph spends whatever it writes.
    backward_graphs_.remove_captured(gradient.device());
    step_graphs_.add_captured(gradient.device());
    optimizer_in_graphs_ = optimizer;
  }
  // For another optimizer, each replay of such a graph still makes a new gradient.
  if (step_graphs_.any_alive() && optimizer != optimizer_in_graphs_) return;
  if (std::ranges::count(spent_by_, optimizer) == 0) spent_by_.push_back(optimizer);
}

}  // namespace ampguard::internal
