// Random orders of a scaler's calls, legal or not, over optimizers that share a parameter. The oracle has no scaler:
// it sums plain gradients in fp64. Each call gives its result, or is refused and changes nothing.
#include <torch/torch.h>

#include "ampguard/ampguard.h"
#include "ampguard/testing/dice.h"
#include "ampguard/testing/expect.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/warnings.h"

namespace ampguard::testing {
namespace {

// Optimizer 0 has weights 0 and 1, and optimizer 1 has weights 1 and 2.
class Orders {
 public:
  Orders(int seed, at::Device device)
      : dice_(seed), scaler_(device, {.init_scale = 4, .growth_interval = 1, .max_scale = 64}) {
    const at::ScalarType type = dice_.one_in(2) ? at::kFloat : at::kHalf;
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
    const std::string error = error_from([&] { call(dice_.below(9), dice_.below(2)); });
    if (error != "no error") EXPECT_THAT(error, ::testing::HasSubstr("The order is")) << history_;
    for (size_t index = 0; index < weights_.size(); ++index)
      EXPECT_EQ(weights_[index].item<double>(), wanted_[index]) << history_;
  }

 private:
  void call(int which, size_t side) {
    history_ += c10::str(
        std::array{"scale", "backward", "backward", "unscale", "step", "step", "update", "zero", "load"}.at(which),
        side, " ");
    torch::optim::Optimizer& optimizer = *optimizers_[side];
    if (which <= 2 && !loss_.defined()) {
      loss_ = scaler_.scale(weights_[side].sum() + weights_[side + 1].sum());
      side_of_loss_ = side;
    }
    if (which == 1 || which == 2) {
      std::exchange(loss_, {}).backward();
      for (const size_t index : {side_of_loss_, side_of_loss_ + 1}) ++sums_[index];
    }
    if (which == 3) scaler_.unscale(optimizer);
    if ((which == 4 || which == 5) && scaler_.step(optimizer).applied()) {
      for (const size_t index : {side, side + 1}) wanted_[index] -= sums_[index];
    }
    if (which == 6) scaler_.update();
    if (which == 7) {
      optimizer.zero_grad(/*set_to_none=*/dice_.one_in(2));
      sums_[side] = sums_[side + 1] = 0;
    }
    if (which == 8) {
      scaler_.abandon();
      scaler_.load_state({.scale = 2});
    }
  }

  Dice dice_;
  GradScaler scaler_;
  std::array<at::Tensor, 3> weights_;
  std::array<std::unique_ptr<torch::optim::Optimizer>, 2> optimizers_;
  at::Tensor loss_;  // scaled, and waiting for its backward pass
  size_t side_of_loss_ = 0;
  std::array<double, 3> sums_ = {};
  std::array<double, 3> wanted_ = {};
  std::string history_;
};

class CallOrders : public LibraryTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(CallOrders);

TEST_P(CallOrders, GiveThePlainUpdateOrARefusal) {
  const Warnings of_zeroed_gradients;
  for (int seed = 0; seed < runs_wanted() && !HasFailure(); ++seed) {
    SCOPED_TRACE(c10::str("seed ", seed));
    Orders orders(seed, device());
    for (int call = 0; call < 24 && !HasFailure(); ++call) orders.make_a_call();
  }
}

TEST_P(CallOrders, RefuseASecondCountAndWarnOfAForgottenScale) {
  const at::Tensor weight = torch::zeros({1}, device()).requires_grad_();
  SGD first({{"weight", weight}}, {.lr = 1});
  SGD second({{"weight", weight}}, {.lr = 1});
  GradScaler scaler(device());
  const Warnings warnings;
  scaler.scale(weight.sum()).backward();
  scaler.unscale(first, 0.5);
  EXPECT_ERROR("already been unscaled with a count of 0.5", scaler.step(second));
  scaler.step(second, 0.5);
  scaler.update();
  EXPECT_EQ(weight.item<double>(), -2);
  EXPECT_THAT(warnings.messages, ::testing::IsEmpty());

  first.zero_grad();
  weight.sum().backward();
  scaler.step(first);
  EXPECT_THAT(warnings.messages, ::testing::ElementsAre(::testing::HasSubstr("Call scaler.scale(loss).backward()")));
}

}  // namespace
}  // namespace ampguard::testing
