// Turns the gradients of all ranks into those of one step. As in DDP, they are all-reduced. With a sharded optimizer
// they are reduce-scattered, as in ZeRO. Those of wrapped modules are reduce-scattered after each micro-batch, as in
// FSDP, and the accumulator holds this rank's shards of them. In one process, nothing is sent.
#pragma once

#include "ampguard/distributed/internal/gradient_reducer.h"
#include "ampguard/optim/internal/gradient_sums.h"
#include "ampguard/optim/step_result.h"
#include "ampguard/train/internal/trainer_context.h"

namespace ampguard::internal {

// All ranks call each method together, except before_backward() and after_backward().
class GradientSync {
 public:
  // The constructor shards what is to be sharded, so the ranks' weights have to be equal by then.
  explicit GradientSync(const TrainerContext& context);

  // Runs `work`, which may differ from rank to rank, and returns every rank's result. If it throws on any rank, this
  // throws on all. If the pass is `closing` a window, this rank's gradients have been sent when it returns.
  template <class Work>
  auto pass(SyncPoint point, const Work& work, const GradientSums* closing = nullptr) {
    std::vector<decltype(work())> results(1);
    run_pass(
        [&] { results[0] = work(); },
        [&](const std::exception_ptr& error) { results = context_.control_plane.exchange(point, results[0], error); },
        closing);
    return results;
  }
  // Tells whether the last pass revealed the order of the SyncBatchNorm layers too late for its own statistics.
  bool has_to_repeat_pass();

  // The work of a pass calls these two around backward. Gradients that are `undecided` may yet be dropped, and so are
  // not sent during backward. A weight of 0 drops the gradients.
  void before_backward(const at::Tensor& loss, double weight, bool undecided);
  void after_backward(double weight);

  // Adds this rank's gradients to `window`, unless the weight is 0 or they have been sent because their pass `closes`
  // it.
  void accumulate(GradientSums& window, double weight, bool closes);
  // Forgets what the passes since the last accumulate() or step() have sent.
  void abandon();

  // `take` steps on the gradients of `holders`, which are the parameters or this rank's shards of them. The gradients
  // are weighted sums, and `counts` has each rank's total weight.
  using TakeStep = std::function<StepResult(const Tensors& holders, const std::vector<double>& counts)>;
  StepResult step(const GradientSums& closing, const TakeStep& take);

 private:
  using Exchange = std::function<void(const std::exception_ptr&)>;
  void run_pass(const std::function<void()>& work, const Exchange& exchange, const GradientSums* closing);
  StepResult step_everywhere(const std::function<StepResult()>& take_step);
  Tensors reduced_parameters() const;
  bool uses_coordinator() const { return ranks_ != nullptr && (context_.has_sync_batch_norm || wrapped_ != nullptr); }

  const TrainerContext& context_;
  Ranks* ranks_ = context_.options.ranks.get();
  std::unique_ptr<GradientReducer> reducer_;  // This is null in one process, as `ranks_` is.
  WrappedModules* wrapped_ = nullptr;
  double kept_weight_ = 0;
  Coordinator::LayerOrder layer_order_;
};

}  // namespace ampguard::internal
