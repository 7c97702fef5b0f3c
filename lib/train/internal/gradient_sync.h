// How the gradients of the ranks become those of one step. This class is for one process. gradient_sync.cc also has
// the one for DDP and ZeRO, and the one for FSDP. Every method is collective, except those that are inside a pass.
#pragma once

#include "ampguard/train/internal/setup.h"
#include "ampguard/train/internal/window.h"

namespace ampguard::internal {

class GradientSync {
 public:
  // It shards what is to be sharded, so the ranks have to be equal by now.
  static std::unique_ptr<GradientSync> of(Setup& setup);
  explicit GradientSync(Setup& setup) : setup_(setup) {}
  virtual ~GradientSync() = default;

  // Runs `work`, in which the ranks go their own ways, and gives every rank's result. If it throws on any rank, this
  // throws on all. If it is `closing` a window, this rank's gradients are under way by then.
  template <class Work>
  auto pass(Call call, const Work& work, const Window* closing = nullptr) {
    std::vector<decltype(work())> results(1);
    run_pass([&] { results[0] = work(); },
             [&](const std::exception_ptr& error) { results = setup_.meetings.meet(call, results[0], error); },
             closing);
    return results;
  }
  // Whether the last pass has shown in which order the SyncBatchNorm layers run, too late for its own statistics.
  virtual bool has_to_repeat_pass() { return false; }

  // These two are inside a pass. If the gradients are `undecided` they may yet be dropped, so none can be sent early.
  // A weight of 0 drops them.
  virtual void before_backward(const Loss& /*loss*/, bool /*undecided*/) {}
  virtual void after_backward(double weight);

  // It adds this rank's gradients to `window`, unless the weight is 0 or they are under way because they `close` it.
  virtual void accumulate(Window& window, double weight, bool closes);
  // It forgets what the passes since the last accumulate() or step() have sent.
  virtual void abandon() {}

  // `take` steps on the gradients of `holders`, which are sums over the weights that each rank has in `counts`.
  using TakeStep = std::function<StepResult(const Tensors& holders, const std::vector<double>& counts)>;
  virtual StepResult step(const Window& closing, const TakeStep& take);

 protected:
  using Meet = std::function<void(const std::exception_ptr&)>;
  virtual void run_pass(const std::function<void()>& work, const Meet& /*meet*/, const Window* /*closing*/) { work(); }
  Setup& setup() const { return setup_; }

 private:
  Setup& setup_;
};

}  // namespace ampguard::internal
