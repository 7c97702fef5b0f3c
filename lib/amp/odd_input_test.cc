// These tests give options, gradients and parameters that a loop seldom has. Each comes out right, or is refused with
// its cause.
#include <torch/torch.h>

#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/slope.h"

namespace ampguard::testing {
namespace {

class OddInput : public LibraryTest {
 protected:
  Slope model{device()};
};
AMPGUARD_RUN_ON_EACH_BACKEND(OddInput);

TEST_P(OddInput, CountsOutOfPlaceAreRefused) {
  EXPECT_ERROR("max_overflows_at_floor", GradScaler(device(), {.max_overflows_at_floor = 0}));
  GradScaler scaler(device());
  scaler.scale(model.weight.sum()).backward();
  EXPECT_ERROR("count", scaler.unscale(model.optimizer, 0));
  scaler.unscale(model.optimizer, 2);
  EXPECT_ERROR("the count goes to unscale()", scaler.step(model.optimizer, 2));
  scaler.step(model.optimizer);
  EXPECT_EQ(model.value(), -0.5);
}

TEST_P(OddInput, ANarrowLossWithDimensionsIsScaledInFp32) {
  EXPECT_TENSORS(GradScaler(device()).scale(torch::full({1}, 3, at::device(device()).dtype(at::kHalf))),
                 torch::full({1}, 3 * 65536.0));
}

TEST_P(OddInput, ASparseNarrowGradientKeepsWhatScalingSaved) {
  const at::Tensor table = torch::zeros({2, 1}, at::device(device()).dtype(at::kHalf).requires_grad(true));
  SGD optimizer({{"table", table}});
  GradScaler scaler(device());
  const at::Tensor rows =
      torch::embedding(table, torch::ones({2}, at::device(device()).dtype(at::kLong)), -1, false, /*sparse=*/true);
  scaler.scale(rows.to(at::kFloat).sum() * 0x1p-30).backward();
  scaler.unscale(optimizer);
  EXPECT_TENSORS(table.grad().to_dense(), torch::tensor({{0.0}, {0x1p-29}}));
}

TEST_P(OddInput, AnOverflowInAnImaginaryPartSkipsTheStep) {
  const at::Tensor weight = torch::zeros({1}, at::device(device()).dtype(at::kComplexFloat).requires_grad(true));
  torch::optim::SGD optimizer({weight}, 1);
  GradScaler scaler(device(), {.enabled = false});
  weight.mutable_grad() = torch::view_as_complex(torch::tensor({{3.0F, 4.0F}})).to(device());
  EXPECT_EQ(scaler.step(optimizer).grad_norm(), 5);
  scaler.update();
  weight.mutable_grad() = torch::view_as_complex(torch::tensor({{3.0F, INFINITY}})).to(device());
  EXPECT_FALSE(scaler.step(optimizer).applied());
}

TEST_P(OddInput, AGroupThatWasRefusedCanBeAddedUnderAnotherName) {
  const at::Tensor other = torch::zeros({1}, device()).requires_grad_();
  EXPECT_ERROR("two parameters are named", model.optimizer.add_group({{"weight", other}}));
  model.optimizer.add_group({{"other", other}});
  EXPECT_THAT(model.optimizer.master_weights().keys(), ::testing::ElementsAre("weight", "other"));
}

TEST_P(OddInput, ASavedDecayOutOfRangeIsRefused) {
  const NamedTensors state = model.optimizer.state_dict();
  state["settings"][2].fill_(1.5);
  EXPECT_ERROR("the EMA's decay", model.optimizer.load_state_dict(state));
}

TEST_P(OddInput, AParameterOrGradientThatNoLongerFitsIsRefused) {
  model.weight.mutable_grad() = torch::ones({2}, device());
  EXPECT_ERROR("its gradient is [2]", model.optimizer.step());
  model.weight.set_data(torch::zeros({1}, at::device(device()).dtype(at::kDouble)));
  model.weight.mutable_grad() = torch::ones_like(model.weight);
  EXPECT_ERROR("is Double", model.optimizer.step());
  EXPECT_EQ(model.value(), 0);
}

TEST_P(OddInput, AGradientOnAnotherDeviceIsRefused) {
  if (device().is_cpu()) GTEST_SKIP() << "it takes two devices";
  model.weight.sum().backward();
  EXPECT_ERROR("the scaler is on cpu", GradScaler(at::kCPU).unscale(model.optimizer));
}

}  // namespace
}  // namespace ampguard::testing
