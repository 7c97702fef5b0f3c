// Tests what happens between unscaling and the step: the callback, and clipping.
#include <torch/torch.h>

#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/slope.h"

namespace ampguard::testing {
namespace {

// The model has one weight of two elements, which starts at 0 and whose gradient is the batch.
struct Pair : torch::nn::Module {
  Pair(at::Device device, bool stock) : weight(register_parameter("weight", torch::zeros({2}, device))) {
    optimizer = std::make_unique<SGD>(parameters(), SGDOptions{.lr = 1});
    if (stock) optimizer = std::make_unique<torch::optim::SGD>(parameters(), 1);
  }
  Trainer trainer(const TrainerOptions& options) {
    return {*this, *optimizer, [this](const Batch& batch) { return (weight * batch[0].to(weight.device())).sum(); },
            options};
  }

  at::Tensor weight;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
};

Batch gradient_of(double first, double second) { return {torch::tensor({first, second})}; }

class BeforeStep : public LibraryTest {
 protected:
  Scratch scratch;
};
AMPGUARD_RUN_ON_EACH_BACKEND(BeforeStep);

TEST_P(BeforeStep, SeesAndChangesTheWindowsUnscaledMeanUnlessItOverflowed) {
  for (const bool stock : {false, true}) {
    Pair model(device(), stock);
    Tensors seen;
    bool throws = false;
    const auto look = [&](const NamedTensors& gradients) {
      seen.push_back(gradients["weight"].clone());
      EXPECT_TRUE(model.weight.grad().is_same(gradients["weight"]));
      TORCH_CHECK(!throws, "not now");
      gradients["weight"].mul_(10);
    };
    Trainer trainer = model.trainer({.precision = at::kHalf, .accumulate = 2, .callbacks = {.before_step = look}});
    trainer.fit(std::vector{gradient_of(1, 2), gradient_of(3, 4), gradient_of(1e35, 0)});
    ASSERT_EQ(seen.size(), 1);
    EXPECT_TENSORS(seen[0], torch::tensor({2, 3}));
    EXPECT_EQ(trainer.scaler().get_scale(), 32768);
    throws = true;
    trainer.train_batch(gradient_of(1, 1));
    EXPECT_ERROR("not now", trainer.finish_window());
    EXPECT_TENSORS(model.weight, torch::tensor({-20, -30}));
  }
}

TEST_P(BeforeStep, ClipsAnyOptimizerAtAThresholdThatCanChangeAndIsSaved) {
  for (const bool stock : {false, true}) {
    Pair model(device(), stock);
    Trainer trainer = model.trainer({.precision = at::kHalf, .max_grad_norm = 10});
    const auto update = [&](Trainer& stepping) {
      const at::Tensor before = model.weight.detach().clone();
      EXPECT_NEAR(stepping.train_batch(gradient_of(30, 40)).step->grad_norm(), 50, 1e-5);
      return before - model.weight.detach();
    };
    EXPECT_TENSORS(update(trainer), torch::tensor({6, 8}), {.absolute = 1e-5});
    trainer.set_max_grad_norm(5);
    trainer.set_max_grad_value(3.5);
    trainer.save(scratch / "run");
    EXPECT_ERROR("max_grad_norm must be finite and above 0", trainer.set_max_grad_norm(0));
    trainer.set_max_grad_norm(std::nullopt);
    EXPECT_TENSORS(update(trainer), torch::tensor({3.5, 3.5}), {.absolute = 1e-5});
    Trainer resumed = model.trainer({.precision = at::kHalf});
    resumed.load(scratch / "run");
    EXPECT_TENSORS(update(resumed), torch::tensor({3.0, 3.5}), {.absolute = 1e-5});
  }
  Slope model(device());
  model.optimizer.set_max_grad_norm(0.5);
  model.optimizer.set_max_grad_value(0.25);
  model.weight.sum().backward();
  model.optimizer.step();
  EXPECT_EQ(model.value(), -0.25);
  Trainer(model, model.optimizer, model.loss_function(), {.max_grad_value = 1}).train_batch(Slope::batches(1)[0]);
  EXPECT_NEAR(model.value(), -0.75, 1e-6);
}

TEST_P(BeforeStep, GetsTheMeanOverRanksOrThisRanksShard) {
  on_ranks(2, device(), [&](const SharedRanks& ranks) {
    for (const auto& [stock, sharded] : {std::pair(true, false), std::pair(false, false), std::pair(false, true)}) {
      Pair model(ranks->device(), stock);
      Tensors seen;
      const auto look = [&](const NamedTensors& gradients) {
        seen.push_back(gradients["weight"].clone());
        TORCH_CHECK(seen.size() != 1 || ranks->rank() == 0, "not on this rank");
      };
      Trainer trainer = model.trainer({.precision = at::kHalf,
                                       .callbacks = {.before_step = look},
                                       .ranks = ranks,
                                       .sharded = sharded,
                                       .max_grad_norm = 2.5});
      const Batch mine = ranks->rank() == 0 ? gradient_of(2, 0) : gradient_of(4, 8);
      EXPECT_ERROR("not on this rank", trainer.train_batch(mine));
      trainer.train_batch(gradient_of(0, ranks->rank() * 1e38));
      trainer.train_batch(mine);
      ASSERT_EQ(seen.size(), 2);
      EXPECT_TENSORS(seen[1], torch::tensor({3, 4}).narrow(0, sharded ? ranks->rank() : 0, sharded ? 1 : 2));
      EXPECT_TENSORS(model.weight, torch::tensor({-1.5, -2.0}), {.absolute = 1e-6});
    }
  });
}

struct Product : torch::autograd::Function<Product> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& rows,
                            const at::Tensor& weight) {
    remember_autocast(context);
    context->save_for_backward({rows});
    return rows.mm(weight);
  }
  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& out) {
    const AutocastOfForward autocast(context);
    const at::Tensor gradient = context->get_saved_variables()[0].t().mm(out[0]);
    EXPECT_EQ(gradient.scalar_type(), out[0].scalar_type());
    return {{}, gradient};
  }
};

TEST_P(BeforeStep, ACustomBackwardGetsTheAutocastOfItsForward) {
  for (const at::ScalarType precision : {at::kHalf, at::kBFloat16, at::kFloat}) {
    const at::Tensor weight = torch::zeros({2, 1}, device()).requires_grad_();
    const at::Tensor loss = [&] {
      const Autocast autocast(device(), precision);
      return Product::apply(torch::ones({3, 2}, device()), weight).sum();
    }();
    const Autocast another(device(), precision == at::kFloat ? at::kHalf : at::kFloat);
    loss.backward();
    EXPECT_TENSORS(weight.grad(), torch::full({2, 1}, 3));
  }
}

}  // namespace
}  // namespace ampguard::testing
