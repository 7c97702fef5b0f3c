// These tests step on other streams and devices than the default ones. On `simulated`, any race fails them.
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/torch.h>

#include "ampguard/testing/rank_training.h"

namespace ampguard::testing {
namespace {

class Streams : public CudaTest {
 protected:
  static c10::Stream new_stream(at::Device device) {
    return c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(device);
  }
  static c10::Stream default_stream(at::Device device) { return c10::Stream(c10::Stream::DEFAULT, device); }
  static void order(c10::Stream earlier, c10::Stream later) {
    c10::Event event(at::kCUDA);
    event.record(earlier);
    event.block(later);
  }
};
AMPGUARD_RUN_ON_EACH_BACKEND(Streams);

TEST_P(Streams, AStepOnAnotherStreamKeepsTheMemoryThatItUses) {
  const c10::Stream side = new_stream(device());
  std::optional<StepResult> step;
  at::Tensor result;
  {
    const at::Tensor weight = torch::zeros({3}, at::device(device()).dtype(at::kHalf).requires_grad(true));
    SGD optimizer({{"weight", weight}}, {.lr = 1, .momentum = 0.5});
    GradScaler scaler(device(), {.init_scale = 4});
    for (const c10::Stream stream : {default_stream(device()), side}) {
      optimizer.zero_grad();
      scaler.scale(weight.sum()).backward();
      order(default_stream(device()), stream);
      const c10::StreamGuard on_stream(stream);
      step = scaler.step(optimizer);
      scaler.update();
    }
    const c10::StreamGuard on_side(side);
    result = weight.detach().clone();
  }
  // All of that has gone back to the default stream's pool, and nothing has waited for the step.
  torch::full({3}, NAN, device());
  EXPECT_TRUE(step->applied());
  EXPECT_TENSORS(result, torch::full({3}, -2.5));
}

TEST_P(Streams, ScalingOnAnotherStreamKeepsTheScale) {
  const c10::Stream side = new_stream(device());
  const at::Tensor loss = torch::ones({}, device());
  at::Tensor scaled;
  {
    const GradScaler scaler(device(), {.init_scale = 4});
    order(default_stream(device()), side);
    const c10::StreamGuard on_side(side);
    scaled = scaler.scale(loss);
  }
  // The scale's memory has gone back to the default stream's pool.
  torch::full({3}, NAN, device());
  order(side, default_stream(device()));
  EXPECT_EQ(scaled.item<double>(), 4);
}

TEST_P(Streams, AnUpdateOnAnotherStreamKeepsTheDecision) {
  const c10::Stream side = new_stream(device());
  const at::Tensor weight = torch::zeros({3}, at::device(device()).requires_grad(true));
  torch::optim::SGD optimizer({weight}, 1);
  // With that limit, each update() looks at the decision's streak.
  GradScaler scaler(device(), {.max_overflows_at_floor = 1});
  scaler.scale(weight.sum()).backward();
  scaler.step(optimizer);
  order(default_stream(device()), side);
  {
    const c10::StreamGuard on_side(side);
    scaler.update();
  }
  // This gives the decision's memory back to the default stream's pool.
  scaler.load_state({.scale = 2});
  EXPECT_TENSORS(torch::ones({3}, device()) + weight, torch::zeros({3}));
}

TEST_P(Streams, AStepWorksOnADeviceThatIsNotCurrent) {
  const at::Device last(at::kCUDA, static_cast<at::DeviceIndex>(torch::cuda::device_count() - 1));
  const at::Tensor weight = torch::zeros({3}, at::device(last).requires_grad(true));
  SGD optimizer({{"weight", weight}}, {.lr = 1});
  GradScaler scaler(last);
  scaler.scale(weight.sum()).backward();
  EXPECT_TRUE(scaler.step(optimizer).applied());
  EXPECT_TENSORS(weight, torch::full({3}, -1));
}

TEST_P(Streams, ARateThatChangesAtEachStepNeedsNoWait) {
  const at::Tensor weight = torch::zeros({3}, at::device(device()).requires_grad(true));
  SGD optimizer({{"weight", weight}});
  GradScaler scaler(device());
  forbid_cuda_waits(true);
  for (const double rate : {1, 2, 4}) {
    optimizer.param_groups()[0].options().set_lr(rate);
    optimizer.zero_grad();
    scaler.scale(weight.sum()).backward();
    scaler.step(optimizer);
    scaler.update();
  }
  forbid_cuda_waits(false);
  EXPECT_TENSORS(weight, torch::full({3}, -7));
}

TEST_P(Streams, RanksTrainOnAnotherStreamAsOnTheDefaultOne) {
  on_ranks(2, device(), [](const SharedRanks& ranks) {
    for (const Split split : kAllSplits) {
      const auto trained_on = [&](c10::Stream stream) {
        const c10::StreamGuard on_stream(stream);
        Tagger model(ranks->device());
        Adam optimizer(model.named_parameters());
        Trainer(model, optimizer, model.loss_function(),
                with_ranks({.bucket_bytes = 64}, ranks, split, model.wrappable()))
            .fit(sampled(Tagger::rows(8), 4, ranks));
        NamedTensors weights = model.whole();
        for (auto& item : weights) *item = item->cpu();
        return weights;
      };
      EXPECT_TENSORS(trained_on(new_stream(ranks->device())), trained_on(default_stream(ranks->device())));
    }
  });
}

}  // namespace
}  // namespace ampguard::testing
