// These tests capture scale(), step() and update() in CUDA graphs. A replay has to give what the same calls give with
// no graph.
#include "ampguard/testing/graph.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/torch.h>

#include "ampguard/ampguard.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/warnings.h"

namespace ampguard::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr GradScalerOptions kLivelyScale = {.init_scale = 8, .growth_interval = 2};

// This small network's batch is always in the same memory, as a graph needs.
struct Loop {
  Loop(at::Device on, at::ScalarType type, bool by_sgd = false) : device(on), scaler(on, kLivelyScale) {
    torch::manual_seed(5);
    model = torch::nn::Sequential(torch::nn::Linear(3, 9), torch::nn::Tanh(), torch::nn::Linear(9, 2));
    model->to(device, type);
    input = torch::ones({4, 3}, at::device(device).dtype(type));
    if (by_sgd) {
      optimizer = std::make_unique<SGD>(model->named_parameters(), SGDOptions{.lr = 0.1, .momentum = 0.9});
    } else {
      optimizer = std::make_unique<AdamW>(model->named_parameters(), AdamWOptions{.lr = 0.01, .max_grad_norm = 0.5});
    }
    optimizer->enable_ema(0.5);
    // cuBLAS makes its handles at their first use, which it cannot do in a capture.
    model->forward(input).sum().backward();
    optimizer->zero_grad();
  }

  // Every fourth batch overflows.
  void load_batch(int number) const { input.fill_(number % 4 == 3 ? INFINITY : 0.25 * number); }
  void backward() {
    const Autocast autocast(device, input.scalar_type() == at::kFloat ? at::kHalf : at::kFloat);
    scaler.scale(model->forward(input).to(at::kFloat).square().mean()).backward();
  }
  StepResult step() {
    if (unscales) scaler.unscale(*optimizer);
    StepResult result = scaler.step(*optimizer);
    scaler.update();
    return result;
  }
  StepResult iteration() {
    optimizer->zero_grad();
    backward();
    return step();
  }

  at::Device device;
  torch::nn::Sequential model = nullptr;
  at::Tensor input;
  std::unique_ptr<Optimizer> optimizer;
  GradScaler scaler;
  bool unscales = false;
};

class Graphs : public CudaTest {
 protected:
  void SetUp() override {
    CudaTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    on_side_.emplace(c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(device()));
  }
  static void expect_the_same(Loop& graphed, Loop& plain) {
    EXPECT_TENSORS(state_of(*graphed.model), state_of(*plain.model));
    EXPECT_TENSORS(graphed.optimizer->state_dict(), plain.optimizer->state_dict());
    EXPECT_EQ(graphed.scaler.state(), plain.scaler.state());
  }

 private:
  std::optional<c10::StreamGuard> on_side_;
};
AMPGUARD_RUN_ON_EACH_BACKEND(Graphs);

TEST_P(Graphs, AWholeIterationReplaysWithAChangingRateAndScale) {
  for (const at::ScalarType type : {at::kFloat, at::kHalf, at::kBFloat16}) {
    for (const int variant : {0, 1, 2}) {
      SCOPED_TRACE(c10::str(type, " ", variant));
      Loop graphed(device(), type, variant == 1);
      Loop plain(device(), type, variant == 1);
      torch::optim::StepLR graphed_schedule(*graphed.optimizer, 2, 0.5);
      torch::optim::StepLR plain_schedule(*plain.optimizer, 2, 0.5);
      graphed.unscales = plain.unscales = variant == 2;
      graphed.iteration();
      plain.iteration();
      const Warnings warnings;
      std::optional<StepResult> latest;
      const auto replay = capture_graph([&] { latest = graphed.iteration(); });
      expect_the_same(graphed, plain);
      for (int batch = 0; batch < 9; ++batch) {
        forbid_cuda_waits(true);
        graphed.load_batch(batch);
        replay();
        graphed_schedule.step();
        forbid_cuda_waits(false);
        plain.load_batch(batch);
        const StepResult expected = plain.iteration();
        plain_schedule.step();
        EXPECT_EQ(latest->applied(), batch % 4 != 3);
        EXPECT_EQ(c10::str(*latest), c10::str(expected));
      }
      expect_the_same(graphed, plain);
      EXPECT_THAT(warnings.messages, IsEmpty());
    }
  }
}

TEST_P(Graphs, TwoGraphsAndPlainIterationsShareOneScaleAndOneOptimizer) {
  Loop graphed(device(), at::kHalf);
  Loop plain(device(), at::kHalf);
  graphed.iteration();
  plain.iteration();
  const std::function<void()> iteration = [&] { graphed.iteration(); };
  const std::array ways = {capture_graph(iteration), capture_graph(iteration), iteration};
  for (int batch = 0; batch < 12; ++batch) {
    for (Loop* loop : {&graphed, &plain}) {
      loop->load_batch(batch);
      if (batch == 4) loop->scaler.load_state({.scale = 128, .clean_streak = 1});
      if (batch == 6) loop->optimizer->set_group_options(0, {.weight_decay = 0.5});
      if (batch == 7) loop->optimizer->param_groups()[0].options().set_lr(0.05);
      if (batch == 9) loop->optimizer->load_weights({{"2.bias", torch::full({2}, 0.1001)}});
    }
    ways.at(batch % 3)();
    plain.iteration();
    expect_the_same(graphed, plain);
  }
}

// PyTorch's recipe captures only this much, because its own scaler's step cannot be captured.
TEST_P(Graphs, BackwardAloneCanBeCaptured) {
  for (const bool unscales : {false, true}) {
    Loop graphed(device(), at::kHalf);
    Loop plain(device(), at::kHalf);
    graphed.unscales = plain.unscales = unscales;
    const Warnings warnings;
    const auto replay = capture_graph([&] { graphed.backward(); });
    for (int batch = 0; batch < 7; ++batch) {
      graphed.load_batch(batch);
      replay();
      graphed.step();
      plain.load_batch(batch);
      plain.iteration();
    }
    expect_the_same(graphed, plain);
    EXPECT_THAT(warnings.messages, IsEmpty());
  }
}

TEST_P(Graphs, BackwardAloneCanBeCapturedForAStockOptimizer) {
  const at::Tensor weight = torch::zeros({2}, at::device(device()).dtype(at::kHalf).requires_grad(true));
  torch::optim::SGD optimizer({weight}, 1);
  GradScaler scaler(device(), kLivelyScale);
  const auto replay = capture_graph([&] { scaler.scale(weight.sum()).backward(); });
  for (int batch = 0; batch < 5; ++batch) {
    replay();
    scaler.step(optimizer);
    scaler.update();
  }
  EXPECT_TENSORS(weight, torch::full({2}, -5));
  EXPECT_EQ(scaler.get_scale(), 32);
}

TEST_P(Graphs, TheStepAloneCanBeCaptured) {
  for (const bool unscales : {false, true}) {
    Loop graphed(device(), at::kBFloat16);
    Loop plain(device(), at::kBFloat16);
    graphed.unscales = plain.unscales = unscales;
    graphed.iteration();
    plain.iteration();
    graphed.optimizer->zero_grad();
    graphed.backward();
    const auto replay = capture_graph([&] { graphed.step(); });
    for (int batch = 0; batch < 7; ++batch) {
      graphed.load_batch(batch);
      graphed.optimizer->zero_grad(/*set_to_none=*/false);
      graphed.backward();
      replay();
      plain.load_batch(batch);
      plain.iteration();
    }
    expect_the_same(graphed, plain);
  }
}

TEST_P(Graphs, AStepWithNoScalerCanBeCapturedAndStillStalls) {
  const at::Tensor weight = torch::zeros({2}, at::device(device()).requires_grad(true));
  weight.mutable_grad() = torch::ones_like(weight);
  SGD optimizer({{"weight", weight}}, {.lr = 1});
  optimizer.step();
  const auto replay = capture_graph([&] { optimizer.step(); });
  replay();
  replay();
  weight.grad().fill_(NAN);
  for (int step = 0; step < 49; ++step) replay();
  EXPECT_FALSE(optimizer.last_step().stalled());
  replay();
  EXPECT_TRUE(optimizer.last_step().stalled());
  EXPECT_TENSORS(weight, torch::full({2}, -3));
}

TEST_P(Graphs, AGradientWaitsForALaterStepWhileReplaysMoveTheScale) {
  const auto options = at::device(device()).requires_grad(true);
  const at::Tensor often = torch::zeros({}, options);
  const at::Tensor rarely = torch::zeros({}, options);
  SGD first({{"often", often}}, {.lr = 1});
  SGD second({{"rarely", rarely}}, {.lr = 1});
  GradScaler scaler(device(), {.init_scale = 1, .growth_interval = 1});
  const auto iteration = [&] {
    first.zero_grad(/*set_to_none=*/false);
    scaler.scale(often + rarely).backward();
    scaler.step(first);
    scaler.update();
  };
  iteration();
  const auto replay = capture_graph(iteration);
  replay();
  scaler.scale(rarely * 3).backward();
  replay();
  scaler.step(second);
  EXPECT_TENSORS(torch::stack({often, rarely}), torch::tensor({-3, -6}));
}

// In bf16, 256 + 1 is 256.
TEST_P(Graphs, NarrowGradientsAreSummedInFp32OrRefused) {
  for (const bool scales : {true, false}) {
    const at::Tensor weight = torch::zeros({}, at::device(device()).dtype(at::kBFloat16).requires_grad(true));
    SGD optimizer({{"weight", weight}}, {.lr = 1});
    GradScaler scaler(device());
    const auto pass = [&](double gradient) {
      (scales ? scaler.scale(weight * gradient) : weight * gradient).backward();
    };
    pass(0);
    optimizer.step();
    if (!scales) {
      EXPECT_ERROR("cannot be summed or divided in fp32",
                   capture_graph([&] { optimizer.zero_grad(/*set_to_none=*/false), pass(1); }));
    }
    capture_graph([&] { optimizer.zero_grad(), pass(256), pass(1), optimizer.step(); })();
    EXPECT_EQ(optimizer.master_weights()["weight"].item<double>(), -257);
  }
}

TEST_P(Graphs, AnOverflowThatAReplayClampsStillSkipsItsStep) {
  const at::Tensor weight = torch::zeros({}, at::device(device()).dtype(at::kHalf).requires_grad(true));
  SGD optimizer({{"weight", weight}}, {.lr = 1});
  GradScaler scaler(device(), {.init_scale = 0x1p17});
  const auto iteration = [&] {
    optimizer.zero_grad();
    scaler.scale(weight * 1).backward();
    weight.grad().clamp_(-8, 8);
    scaler.step(optimizer);
    scaler.update();
  };
  iteration();
  const auto replay = capture_graph(iteration);
  replay();
  replay();
  EXPECT_EQ(weight.item<double>(), -1);
}

TEST_P(Graphs, AGraphOfBackwardAloneKeepsNotingOverflows) {
  const at::Tensor weight = torch::zeros({}, at::device(device()).dtype(at::kHalf).requires_grad(true));
  SGD optimizer({{"weight", weight}}, {.lr = 1});
  GradScaler scaler(device(), {.init_scale = 0x1p17});
  const auto replay = capture_graph([&] { scaler.scale(weight * 1).backward(); });
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad(/*set_to_none=*/false);
    replay();
    weight.grad().clamp_(-8, 8);
    optimizer.step();
  }
  EXPECT_EQ(weight.item<double>(), -1);
}

// As in a GAN, the second pass also reaches the weight that has just been stepped.
TEST_P(Graphs, AGraphSpendsTheGradientsThatItStepsOn) {
  const auto options = at::device(device()).requires_grad(true);
  const at::Tensor critic = torch::zeros({}, options);
  const at::Tensor maker = torch::zeros({}, options);
  SGD first({{"critic", critic}}, {.lr = 1});
  SGD second({{"maker", maker}}, {.lr = 1});
  GradScaler scaler(device());
  const auto iteration = [&] {
    first.zero_grad();
    scaler.scale(critic * 1).backward();
    scaler.step(first);
    second.zero_grad();
    scaler.scale((critic + maker) * 2).backward();
    scaler.step(second);
    scaler.update();
  };
  iteration();
  const auto replay = capture_graph(iteration);
  replay();
  EXPECT_EQ(scaler.step(second).outcome(), StepOutcome::kNoGradient);
  EXPECT_TENSORS(torch::stack({critic, maker}), torch::tensor({-2, -4}));
}

TEST_P(Graphs, TheLastStepAndAScheduleFollowReplaysAndOrdinaryStepsAlike) {
  Loop loop(device(), at::kFloat);
  ExponentialDecay schedule(*loop.optimizer, 0.5);
  loop.iteration();
  const auto replay = capture_graph([&] { loop.iteration(); });
  for (int batch = 0; batch < 8; ++batch) {
    loop.load_batch(batch);
    batch % 3 == 2 ? (void)loop.iteration() : replay();
    schedule.step();
    EXPECT_EQ(loop.optimizer->last_step().applied(), batch % 4 != 3);
  }
  EXPECT_EQ(schedule.steps_taken(), 6);
}

TEST_P(Graphs, AGradientThatIsClearedBeforeUpdateStaysCleared) {
  const at::Tensor weight = torch::zeros({2}, at::device(device()).dtype(at::kHalf).requires_grad(true));
  SGD optimizer({{"weight", weight}}, {.lr = 1});
  GradScaler scaler(device(), kLivelyScale);
  const auto iteration = [&] {
    scaler.scale(weight.sum()).backward();
    scaler.unscale(optimizer);
    scaler.step(optimizer);
    optimizer.zero_grad(/*set_to_none=*/false);
    scaler.update();
  };
  iteration();
  const auto replay = capture_graph(iteration);
  replay();
  iteration();
  replay();
  EXPECT_TENSORS(weight, torch::full({2}, -4));
}

TEST_P(Graphs, OptionsThatAreWrittenDirectlyReachAGraphWithTheNextCallThatCanSeeThem) {
  const at::Tensor weight = torch::zeros({}, at::device(device()).requires_grad(true));
  weight.mutable_grad() = torch::ones_like(weight);
  SGD optimizer({{"weight", weight}}, {.lr = 1});
  optimizer.step();
  const auto replay = capture_graph([&] { optimizer.step(); });
  static_cast<torch::optim::SGDOptions&>(optimizer.param_groups()[0].options()).lr(10);
  optimizer.set_group_options(0, {});
  replay();
  optimizer.param_groups()[0].set_options(std::make_unique<torch::optim::SGDOptions>(100));
  weight.grad().fill_(1);
  optimizer.step();
  replay();
  optimizer.param_groups()[0].options().set_lr(1000);
  replay();
  EXPECT_EQ(weight.item<double>(), -1211);
}

TEST_P(Graphs, AChangeThatAGraphCannotFollowIsRefusedWhileThatLives) {
  const std::map<std::string, std::function<void(Loop&)>> changes = {
      {"a load", [](Loop& loop) { loop.optimizer->load_state_dict(loop.optimizer->state_dict()); }},
      {"parameter groups", [](Loop& loop) { loop.optimizer->add_group({{"new", torch::ones({2}, loop.device)}}); }},
      {"the clipping", [](Loop& loop) { loop.optimizer->set_max_grad_norm(2); }},
      {"change of the clipping",
       [](Loop& loop) {
         Trainer(loop.model, *loop.optimizer, [](const Batch& batch) { return batch[0]; }, {.max_grad_value = 1});
       }},
      {"the EMA", [](Loop& loop) { loop.optimizer->enable_ema(0.9); }},
      {"the moments", [](Loop& loop) { loop.optimizer->set_group_options(0, {.amsgrad = true}); }},
      {"a cast", [](Loop& loop) { cast_weights(*loop.model, at::kHalf); }},
  };
  for (const auto& [cause, change] : changes) {
    SCOPED_TRACE(cause);
    Loop graphed(device(), at::kFloat);
    Loop plain(device(), at::kFloat);
    graphed.iteration();
    plain.iteration();
    {
      const auto replay = capture_graph([&] { graphed.iteration(); });
      EXPECT_THAT(error_from([&] { change(graphed); }),
                  ::testing::AllOf(HasSubstr(cause), HasSubstr("Reset the graph")));
      replay();
      plain.iteration();
      expect_the_same(graphed, plain);
    }
    for (Loop* loop : {&graphed, &plain}) change(*loop), loop->iteration();
    capture_graph([&] { graphed.iteration(); })();
    plain.iteration();
    expect_the_same(graphed, plain);
  }
}

TEST_P(Graphs, APlainStepRefusesWhatWasChangedUnseen) {
  for (const bool moves : {false, true}) {
    Loop loop(device(), at::kFloat);
    loop.iteration();
    const auto replay = capture_graph([&] { loop.iteration(); });
    for (const at::Tensor& weight : moves ? loop.model->parameters() : Tensors())
      weight.set_data(weight.detach().clone());
    if (!moves) loop.optimizer->state().clear();
    EXPECT_ERROR(moves ? "a move of the weights" : "a reset of the optimizer's state", loop.iteration());
  }
}

TEST_P(Graphs, WhatCannotBeCapturedSaysSo) {
  Loop loop(device(), at::kFloat);
  const auto error_in_capture = [&](const std::function<void()>& work) {
    std::string error = error_from([&] { capture_graph([&] { loop.input.mul_(1), work(); }); });
    loop.scaler.abandon();
    return error;
  };
  EXPECT_THAT(error_in_capture([&] { loop.iteration(); }), HasSubstr("Take one step with the same parameters"));
  loop.iteration();
  torch::optim::SGD stock(loop.model->parameters(), 1);
  Trainer trainer(loop.model, *loop.optimizer, [&](const Batch& batch) { return loop.model->forward(batch[0]).sum(); });
  const at::Tensor table = torch::zeros({2}, at::device(device()).requires_grad(true));
  table.mutable_grad() = torch::ones_like(table).to_sparse();
  SGD of_table({{"table", table}});
  of_table.step();
  const std::map<std::string, std::function<void()>> calls = {
      {"reading a step's result", [&] { loop.iteration().applied(); }},
      {"reading the scale", [&] { loop.scaler.get_scale(); }},
      {"making or loading a scaler", [&] { loop.scaler.load_state({}); }},
      {"a torch::optim optimizer", [&] { loop.scaler.step(stock); }},
      {"a Trainer's work", [&] { trainer.train_batch({loop.input}); }},
      {"saving an optimizer", [&] { loop.optimizer->state_dict(); }},
      {"a sparse gradient", [&] { of_table.step(); }},
      {"a change of a rate", [&] { loop.iteration(), loop.optimizer->param_groups()[0].options().set_lr(1); }},
  };
  for (const auto& [what, call] : calls)
    EXPECT_THAT(error_in_capture(call),
                ::testing::AllOf(HasSubstr(what), HasSubstr("cannot be captured in a CUDA graph")));
  EXPECT_EQ(loop.optimizer->param_groups()[0].options().get_lr(), 0.01);

  loop.iteration();
  EXPECT_THAT(error_in_capture([&] { loop.backward(); }), HasSubstr("gradients that a step has used"));
  const auto without_update =
      capture_graph([&] { loop.optimizer->zero_grad(), loop.backward(), loop.scaler.step(*loop.optimizer); });
  EXPECT_ERROR("must be captured in one CUDA graph", loop.scaler.update());
  loop.scaler.abandon();
  EXPECT_TRUE(loop.iteration().applied());
}

}  // namespace
}  // namespace ampguard::testing
