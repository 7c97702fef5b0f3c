// What is known of a leaf's gradient besides its values: whether it overflowed, and which optimizers have spent it. It
// lives as long as the leaf. The program may write or replace the gradient at any time, so each call looks at it first.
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

  // A scaled pass calls these two around its write. The first says whether it adds to `sum` or replaces it.
  bool begin_scaled_sum(at::Tensor& sum, at::Device device, const std::shared_ptr<LossScale>& scale);
  void end_scaled_sum(const at::Tensor& sum);
  // That pass writes them, and a step reads them.
  NotedOverflows& overflows() { return overflows_; }

  // autograd::grad() has handed the program a scaled gradient for this leaf, and `token` lives until that is unscaled.
  void note_scaled_copy(const at::Tensor& gradient, const std::shared_ptr<void>& token);

  // Whether `gradient` is there for `optimizer` to step on. Throws if that step could not be right.
  bool is_due(const at::Tensor& gradient, uint64_t optimizer, const std::string& name, bool allows_unscaled_fp16);
  // Whether `gradient` is there, and `optimizer` has not stepped on it yet.
  bool is_unspent(const at::Tensor& gradient, uint64_t optimizer);
  // What it has been divided by since its last backward pass.
  double count() const { return count_; }
  // Throws for a narrow gradient that a CUDA graph points to, and that so cannot be replaced with an fp32 one.
  void refuse_widening_if_pinned(const at::Tensor& gradient) const;
  void note_count(const at::Tensor& gradient, double count, const std::weak_ptr<void>& iteration);
  void spend(const at::Tensor& gradient, uint64_t optimizer);
  // That of the scaled passes which made the gradient, if any.
  std::shared_ptr<LossScale> scale() const { return scale_.lock(); }

  // For the adapter of an optimizer that cannot hold it itself.
  std::shared_ptr<void> adapter;

 private:
  // Says whether the program has written or replaced it since it was last seen.
  bool look_at(const at::Tensor& gradient);
  void remember(const at::Tensor& gradient);
  void forget_origin();
  bool begin_sum(const at::Tensor& sum, at::Device device);
  bool is_pinned(const at::Tensor& gradient) const;
  void widen(at::Tensor& gradient);

  std::mutex mutex_;
  WeakTensor seen_;
  int64_t version_ = 0;
  bool is_new_from_backward_ = false;  // autograd has put a tensor there that has not been seen yet
  bool is_from_backward_ = false;
  c10::SmallVector<uint64_t, 2> spent_by_;

  NotedOverflows overflows_;
  std::weak_ptr<LossScale> scale_;
  bool lacks_scale_ = false;  // it came through fp16 with none
  std::weak_ptr<void> scaled_copy_;
  bool may_be_scaled_copy_ = false;
  double count_ = 1;
  std::weak_ptr<void> iteration_of_count_;
  std::weak_ptr<void> wide_sums_;

  CapturedGraphs writers_;
  CapturedGraphs readers_;
  uint64_t made_in_capture_ = 0;
  uint64_t spent_in_capture_ = 0;
  uint64_t optimizer_in_graphs_ = 0;
};

}  // namespace ampguard::internal
