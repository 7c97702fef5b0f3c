// How the gradients of the ranks become those of one step. This class is for one process. gradient_sync.cc also has
// the one for DDP and ZeRO, and the one for FSDP. Every method is collective, except those that are inside a pass.
#pragma once

#include "ampguard/optim/internal/gradient_sums.h"
#include "ampguard/optim/step_result.h"
#include "ampguard/train/internal/trainer_context.h"

namespace ampguard::internal {

class GradientSync {
 public:
  // It shards what is to be sharded, so the ranks have to be equal by now.
  static std::unique_ptr<GradientSync> of(const ParallelPlan& plan);
  explicit GradientSync(const ParallelPlan& plan) : plan_(plan) {}
  virtual ~GradientSync() = default;

  // Runs `work`, in which the ranks go their own ways, and gives every rank's result. If it throws on any rank, this
  // throws on all. If it is `closing` a window, this rank's gradients are under way by then.
  template <class Work>
  auto pass(SyncPoint call, const Work& work, const GradientSums* closing = nullptr) {
    std::vector<decltype(work())> results(1);
    run_pass([&] { results[0] = work(); },
             [&](const std::exception_ptr& error) { results = plan_.control_plane.exchange(call, results[0], error); },
             closing);
    return results;
  }
  // Whether the last pass has shown in which order the SyncBatchNorm layers run, too late for its own statistics.
  virtual bool has_to_repeat_pass() { return false; }

  // These two are inside a pass. If the gradients are `undecided` they may yet be dropped, so none can be sent early.
  // A weight of 0 drops them.
  virtual void before_backward(const at::Tensor& /*loss*/, double /*weight*/, bool /*undecided*/) {}
  virtual void after_backward(double weight);

  // It adds this rank's gradients to `window`, unless the weight is 0 or they are under way because they `close` it.
  virtual void accumulate(GradientSums& window, double weight, bool closes);
  // It forgets what the passes since the last accumulate() or step() have sent.
  virtual void abandon() {}

  // `take` steps on the gradients of `holders`, which are sums over the weights that each rank has in `counts`.
  using TakeStep = std::function<StepResult(const Tensors& holders, const std::vector<double>& counts)>;
  virtual StepResult step(const GradientSums& closing, const TakeStep& take);

 protected:
  using Exchange = std::function<void(const std::exception_ptr&)>;
  virtual void run_pass(const std::function<void()>& work, const Exchange& /*exchange*/,
                        const GradientSums* /*closing*/) {
    work();
  }
  const ParallelPlan& plan() const { return plan_; }

 private:
  const ParallelPlan& plan_;
};

}  // namespace ampguard::internal
