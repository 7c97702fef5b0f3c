// A GradientState records what is known of a leaf's gradient besides its values: whether it overflowed, and which
// optimizers have spent it by stepping on it. The state lives as long as the leaf. The program may write or replace the
// gradient at any time, so each call first looks for such a write.
#pragma once

#include <mutex>

#include "ampguard/optim/internal/loss_scale.h"

namespace ampguard::internal {

class GradientState final : public LeafWatcher {
 public:
  static std::shared_ptr<GradientState> of(const at::Tensor& leaf);

  // While the result lives, a narrow gradient is widened before a backward pass with no scale adds to it.
  std::shared_ptr<void> keep_sums_wide();
  void before_sum(at::Tensor& sum, const at::Tensor& addend) override;

  // A scaled backward pass calls these around its write. begin_scaled_sum() returns true if the pass has to add to
  // `sum`, and false if it has to replace it.
  bool begin_scaled_sum(at::Tensor& sum, at::Device device, const std::shared_ptr<LossScale>& scale);
  void end_scaled_sum(const at::Tensor& sum);
  // A scaled pass writes this buffer, and a step reads it.
  FoundInfBuffer& found_inf() { return found_inf_; }

  // Records that autograd::grad() has given the program a scaled gradient for this leaf. `token` lives until the
  // program unscales it.
  void record_scaled_copy(const at::Tensor& gradient, const std::shared_ptr<void>& token);

  // Returns whether `optimizer` should step on `gradient`. It throws if that step could not be right.
  bool is_ready_for_step(const at::Tensor& gradient, uint64_t optimizer, const std::string& name,
                         bool allows_unscaled_fp16);
  // Returns whether `gradient` is defined and `optimizer` has not stepped on it yet.
  bool is_unspent(const at::Tensor& gradient, uint64_t optimizer);
  // Returns what the gradient has been divided by since its last backward pass.
  double count() const { return count_; }
  // Throws for a narrow gradient that a CUDA graph points to, because an fp32 one cannot replace it.
  void refuse_widening_if_pinned(const at::Tensor& gradient) const;
  void record_count(const at::Tensor& gradient, double count, const std::weak_ptr<void>& iteration);
  void spend(const at::Tensor& gradient, uint64_t optimizer);
  // Returns the loss scale of the passes that made the gradient, or null if they had none.
  std::shared_ptr<LossScale> scale() const { return scale_.lock(); }

  // adapter_of() keeps an adapter here if its optimizer has no place for it.
  std::shared_ptr<void> adapter;

 private:
  // Returns whether the program has written or replaced the gradient since it was last seen.
  bool notice_writes(const at::Tensor& gradient);
  void remember(const at::Tensor& gradient);
  void forget_origin();
  bool begin_sum(const at::Tensor& sum, at::Device device);
  bool is_pinned(const at::Tensor& gradient) const;
  void widen(at::Tensor& gradient);

  std::mutex mutex_;
  WeakTensor seen_;
  int64_t version_ = 0;
  bool is_new_from_backward_ = false;  // Autograd has put a tensor there that has not been seen yet.
  bool is_from_backward_ = false;
  c10::SmallVector<uint64_t, 2> spent_by_;

  FoundInfBuffer found_inf_;
  std::weak_ptr<LossScale> scale_;
  bool lacks_scale_ = false;  // The gradient came through fp16 with no loss scale.
  std::weak_ptr<void> scaled_copy_;
  bool may_be_scaled_copy_ = false;
  double count_ = 1;
  std::weak_ptr<void> iteration_of_count_;
  std::weak_ptr<void> wide_sums_;

  // The replays of the first graphs write the gradient, and those of the second step on it.
  CapturedGraphs backward_graphs_;
  CapturedGraphs step_graphs_;
  uint64_t made_in_capture_ = 0;
  uint64_t spent_in_capture_ = 0;
  uint64_t optimizer_in_graphs_ = 0;
};

}  // namespace ampguard::internal
