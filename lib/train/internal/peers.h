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
  // Whether any rank has a batch. It may begin such a comparison, which on a GPU is left for confirm_weights().
  virtual bool begin_batch(bool has_one) { return has_one; }
  virtual void confirm_weights() {}

  // Runs `work`, in which the ranks go their own ways, and gives every rank's result. If it throws on any rank, this
  // throws on all. If it is `closing` a window, this rank's gradients are under way by then, weighed by the count that
  // keep_gradients() was given.
  template <class Work>
  auto pass(Call call, const Work& work, const Window* closing = nullptr) {
    std::vector<decltype(work())> results(1);
    run_pass([&] { results[0] = work(); },
             [&](const std::exception_ptr& error) { results = setup_.meetings.meet(call, results[0], error); },
             closing);
    return results;
  }
  // Inside a pass. `undecided` says that the gradients may yet be dropped, so none can be sent early. With a `witness`
  // they can be, and are dropped only if that is not finite.
  virtual void before_backward(const Loss& /*loss*/, bool /*undecided*/, const at::Tensor& /*witness*/) {}
  virtual void keep_gradients(double /*count*/) {}
  virtual void drop_gradients() { clear_gradients(parameters_of(setup_.optimizer)); }
  // In place of step(), after a closing pass.
  virtual void abandon_sending() {}
  // Whether a backward pass can begin before its batch is known to count. Not collective.
  virtual bool can_run_ahead() const { return true; }
  // An fp32 scalar that is finite if every rank's `own` is, or is undefined, and if their weights agree.
  virtual at::Tensor joint_witness(const at::Tensor& own) { return own; }

  // Adds this rank's gradients to `window`. In a window of one they can stay where they are.
  virtual void add_to(Window& window, double count, bool /*closes*/) {
    if (setup_.options.accumulate > 1 || window.batches > 0) window.absorb(parameters_of(setup_.optimizer), count);
  }
  // Adds this rank's pieces of what the ranks have given to wrapped modules since forget_pieces().
  virtual void add_pieces_to(Window& /*window*/) {}
  virtual void forget_pieces() {}
  // The same verdict, weights and buffers on every rank. The scale is left to be updated.
  virtual StepResult step(const Window& closing) {
    closing.hand_over(parameters_of(setup_.optimizer));
    const double count = closing.total_count > 0 ? closing.total_count : 1;
    setup_.show_gradients(parameters_of(setup_.optimizer), count, closing.only_if_finite);
    return setup_.step(count, closing.only_if_finite);
  }
  // Makes the buffers the same on all ranks again. `weights` has one for each rank.
  virtual void merge_buffers(const Tensors& /*before*/, const std::vector<double>& /*weights*/) {}

  // An open window's sums as one process would have them. Rank 0 goes on with them, just as it would after a load.
  virtual Tensors fold(Window& window) { return window.sums; }
  // Makes such sums this rank's part of them.
  virtual void unfold(Window& /*window*/) const {}

 protected:
  using Meet = std::function<void(const std::exception_ptr&)>;
  virtual void run_pass(const std::function<void()>& work, const Meet& /*meet*/, const Window* /*closing*/) { work(); }
  Setup& setup() const { return setup_; }

 private:
  Setup& setup_;
};

}  // namespace ampguard::internal
