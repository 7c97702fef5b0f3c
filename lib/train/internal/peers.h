// A Trainer's dealings with the other ranks. Every method is collective. This class is a group of one, in which there
// is little to do, and team.cc has the one for several ranks.
#pragma once

#include "ampguard/train/internal/setup.h"
#include "ampguard/train/internal/window.h"

namespace ampguard::internal {

class Peers {
 public:
  static std::unique_ptr<Peers> of(Setup& setup);
  explicit Peers(Setup& setup) : setup_(setup) {}
  virtual ~Peers() = default;

  // Checks that the ranks agree, gives all of them rank 0's weights and buffers, and shards what is to be sharded.
  virtual void start() {
    TORCH_CHECK_VALUE(!setup_.stepper->shards().are_split(),
                      "ampguard: an earlier Trainer has sharded this optimizer, so another needs the same ranks");
  }
  // Throws if the ranks' weights differ.
  virtual void compare_weights() {}
  // Whether any rank has a batch.
  virtual bool begin_batch(bool has_one) { return has_one; }

  // Runs `work`, in which the ranks go their own ways, and gives every rank's result. If it throws on any rank, this
  // throws on all. Otherwise the gradients that it has given to wrapped modules go into `window`. If it `closes` the
  // window, this rank's other gradients are under way by then, weighed by the count that keep_gradients() was given.
  template <class Work>
  auto pass(Call call, const Work& work, Window* window = nullptr, bool closes = false) {
    std::vector<decltype(work())> results(1);
    run_pass([&] { results[0] = work(); },
             [&](const std::exception_ptr& error) { results = setup_.meetings.meet(call, results[0], error); }, window,
             closes);
    return results;
  }
  // Inside a pass. `undecided` says that the gradients may yet be dropped, so none can be sent early.
  virtual void before_backward(const Loss& /*loss*/, bool /*undecided*/) {}
  virtual void keep_gradients(double /*count*/) {}
  virtual void drop_gradients() { clear_gradients(parameters_of(setup_.optimizer)); }

  // Adds this rank's gradients to `window`. In a window of one they can stay where they are.
  virtual void add_to(Window& window, double count, bool /*closes*/) {
    if (setup_.options.accumulate > 1 || window.batches > 0) window.absorb(parameters_of(setup_.optimizer), count);
  }
  // The same verdict, weights and buffers on every rank. The scaler is left to be updated.
  virtual StepResult step(const Window& closing) {
    closing.hand_over(parameters_of(setup_.optimizer));
    return step_on(parameters_of(setup_.optimizer), closing.total_count > 0 ? closing.total_count : 1);
  }
  // Makes the buffers the same on all ranks again. `weights` has one for each rank.
  virtual void merge_buffers(const Tensors& /*before*/, const std::vector<double>& /*weights*/) {}

  // An open window's sums as one process would have them. Rank 0 goes on with them, just as it would after a load.
  virtual Tensors fold(Window& window) { return window.sums; }
  // Makes such sums this rank's part of them.
  virtual void unfold(Window& /*window*/) const {}

 protected:
  using Meet = std::function<void(const std::exception_ptr&)>;
  virtual void run_pass(const std::function<void()>& work, const Meet& /*meet*/, Window* /*window*/, bool /*closes*/) {
    work();
  }
  // `holders` are the optimizer's parameters, or this rank's pieces of them, whose gradients are a sum over `count`.
  StepResult step_on(const Tensors& holders, double count) {
    if (!setup_.options.callbacks.before_step) return setup_.scaler.step(setup_.optimizer, count);
    setup_.show_gradients(holders, count);
    return ScalerAccess::step_unscaled(setup_.scaler, setup_.optimizer);
  }
  Setup& setup() const { return setup_; }

 private:
  Setup& setup_;
};

}  // namespace ampguard::internal
