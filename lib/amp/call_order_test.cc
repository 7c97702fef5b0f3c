// These tests make a scaler's calls in random orders, legal or not, over optimizers that share a parameter, with the
// program clipping, reading and setting gradients in between. The oracle has no scaler: it keeps plain gradients in
// fp64. Each call gives its result, or is refused and changes nothing.
#include <torch/torch.h>

#include "ampguard/ampguard.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/dice.h"
#include "ampguard/testing/on_backend.h"

namespace ampguard::testing {
namespace {

struct PlainGradient {
  std::optional<double> value = std::nullopt;
  bool has_overflowed = false;
  std::array<bool, 2> is_spent_by = {};

  bool is_spent() const { return is_spent_by[0] || is_spent_by[1]; }
};

// Optimizer 0 has weights 0 and 1, and optimizer 1 has weights 1 and 2.
class Orders {
 public:
  Orders(int seed, at::Device device)
      : dice_(seed), scaler_(device, {.init_scale = 4, .growth_interval = 1, .max_scale = 64}) {
    const at::ScalarType type = dice_.one_in(2) ? at::kFloat : at::kBFloat16;
    for (at::Tensor& weight : weights_) weight = torch::zeros({1}, at::device(device).dtype(type).requires_grad(true));
    for (size_t side = 0; side < 2; ++side) {
      const NamedTensors own = {{"first", weights_[side]}, {"second", weights_[side + 1]}};
      if (dice_.one_in(2)) {
        optimizers_[side] = std::make_unique<SGD>(own, SGDOptions{.lr = 1});
      } else {
        optimizers_[side] = std::make_unique<torch::optim::SGD>(own.values(), 1);
      }
    }
  }

  void make_a_call() {
    constexpr std::array kCalls = {"scale",  "backward", "backward", "plain", "unscale", "step", "step",
                                   "update", "update",   "zero",     "load",  "clip",    "set",  "overflow"};
    const std::string call = kCalls.at(dice_.below(kCalls.size()));
    const size_t side = dice_.below(2);
    history_ += c10::str(call, side, " ");
    const std::string error = error_from([&] { make(call, side); });
    if (error != "no error") {
      EXPECT_THAT(error, ::testing::ContainsRegex("The order is|was set by hand and has already")) << history_;
    }
    for (size_t index = 0; index < weights_.size(); ++index) {
      const at::Tensor& gradient = weights_[index].grad();
      EXPECT_EQ(weights_[index].item<double>(), wanted_[index]) << history_;
      EXPECT_EQ(gradient.defined() ? std::optional(gradient.item<double>()) : std::nullopt, plain_[index].value)
          << history_;
    }
  }

 private:
  at::Tensor loss_of(size_t side) const { return (weights_[side] + weights_[side + 1]).sum(); }

  void add(size_t side, double addend) {
    for (PlainGradient& plain : std::span(plain_).subspan(side, 2)) {
      if (plain.is_spent() || !plain.value) plain = {};
      // An overflow whose gradient has been cleared since is over.
      plain.has_overflowed = std::isinf(addend) || (plain.has_overflowed && plain.value != 0);
      plain.value = plain.value.value_or(0) + addend;
    }
  }

  void step(size_t side) {
    const bool applied = scaler_.step(*optimizers_[side]).applied();
    const auto is_due = [&](const PlainGradient& plain) { return plain.value && !plain.is_spent_by[side]; };
    const auto own = std::span(plain_).subspan(side, 2);
    // An overflow that unscale() has seen stands for that optimizer's step.
    const bool overflows = std::exchange(saw_overflow_[side], false) || has_overflow(side);
    EXPECT_EQ(applied, !overflows && std::ranges::any_of(own, is_due)) << history_;
    for (size_t index = side; index < side + 2; ++index) {
      if (!is_due(plain_[index])) continue;
      if (applied) wanted_[index] -= plain_[index].value.value_or(0);
      plain_[index].is_spent_by[side] = true;
    }
  }

  bool has_overflow(size_t side) const {
    return std::ranges::any_of(std::span(plain_).subspan(side, 2), [&](const PlainGradient& plain) {
      return plain.value && plain.has_overflowed && !plain.is_spent_by[side];
    });
  }

  // A write makes a spent gradient a new one, and leaves any other its overflow.
  void write(size_t index, double value) {
    plain_[index] = {.value = value, .has_overflowed = plain_[index].has_overflowed && !plain_[index].is_spent()};
  }

  void make(const std::string& call, size_t side) {
    torch::optim::Optimizer& optimizer = *optimizers_[side];
    if ((call == "scale" || call == "backward") && !loss_.defined()) {
      loss_ = scaler_.scale(loss_of(side));
      side_of_loss_ = side;
    }
    if (call == "backward") {
      std::exchange(loss_, {}).backward();
      add(side_of_loss_, 1);
    }
    if (call == "overflow") {
      const at::Tensor loss = loss_of(side);
      loss.register_hook([](const at::Tensor& gradient) { return gradient * INFINITY; });
      scaler_.scale(loss).backward();
      add(side, INFINITY);
    }
    if (call == "plain" && !plain_[side].has_overflowed && !plain_[side + 1].has_overflowed) {
      loss_of(side).backward();
      add(side, 1);
    }
    if (call == "unscale") {
      scaler_.unscale(optimizer);
      saw_overflow_[side] = has_overflow(side);
    }
    if (call == "step") step(side);
    if (call == "update") scaler_.update();
    if (call == "load") {
      scaler_.abandon();
      scaler_.load_state({.scale = 2});
    }
    if (call == "update" || call == "load") saw_overflow_ = {};
    if (call == "zero") {
      const bool to_none = dice_.one_in(2);
      optimizer.zero_grad(to_none);
      for (size_t index = side; index < side + 2; ++index) {
        if (plain_[index].value) write(index, 0);
        if (to_none) plain_[index] = {.has_overflowed = plain_[index].has_overflowed};
      }
    }
    if (call == "clip") {
      // LibTorch clips through data(), so a spent gradient stays spent.
      torch::nn::utils::clip_grad_value_(optimizer.param_groups()[0].params(), 2);
      for (PlainGradient& plain : std::span(plain_).subspan(side, 2)) {
        if (plain.value) plain.value = std::min(*plain.value, 2.0);
      }
    }
    // A tensor that takes the place of one that overflowed may be its clamped copy, so that overflow would stand.
    if (call == "set" && !plain_[side + 1].has_overflowed) {
      weights_[side + 1].mutable_grad() = torch::full({1}, 3.0, weights_[0].device());
      write(side + 1, 3);
    }
  }

  Dice dice_;
  GradScaler scaler_;
  std::array<at::Tensor, 3> weights_;
  std::array<std::unique_ptr<torch::optim::Optimizer>, 2> optimizers_;
  at::Tensor loss_;  // This loss is scaled, and waits for its backward pass.
  size_t side_of_loss_ = 0;
  std::array<PlainGradient, 3> plain_ = {};
  std::array<bool, 2> saw_overflow_ = {};
  std::array<double, 3> wanted_ = {};
  std::string history_;
};

class CallOrders : public LibraryTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(CallOrders);

TEST_P(CallOrders, GiveThePlainUpdateOrARefusal) {
  for (int seed = 0; seed < runs_wanted() && !HasFailure(); ++seed) {
    SCOPED_TRACE(c10::str("seed ", seed));
    Orders orders(seed, device());
    for (int call = 0; call < 32 && !HasFailure(); ++call) orders.make_a_call();
  }
}

TEST_P(CallOrders, DivideASharedGradientByItsCountOnce) {
  const at::Tensor weight = torch::zeros({1}, device()).requires_grad_();
  SGD first({{"weight", weight}}, {.lr = 1});
  SGD second({{"weight", weight}}, {.lr = 1});
  GradScaler scaler(device());
  scaler.scale(weight.sum()).backward();
  scaler.step(first, 0.5);
  scaler.update();
  EXPECT_ERROR("already been unscaled with a count of 0.5", scaler.step(second));
  scaler.step(second, 0.5);
  EXPECT_EQ(weight.item<double>(), -4);
}

}  // namespace
}  // namespace ampguard::testing
