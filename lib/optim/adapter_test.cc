// An optimizer's masters and clipping are its own, whoever steps, saves or casts it.
#include <torch/torch.h>

#include "ampguard/ampguard.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/slope.h"

namespace ampguard::testing {
namespace {

// This SGD has a class of options that ampguard does not know.
struct Homemade : torch::optim::Optimizer {
  struct Options : torch::optim::OptimizerCloneableOptions<Options> {
    explicit Options(double lr = 0) : rate(lr) {}
    double get_lr() const override { return rate; }
    void set_lr(double lr) override { rate = lr; }
    double rate;
  };
  Homemade(const Tensors& parameters, double rate) : Optimizer(parameters, std::make_unique<Options>(rate)) {}
  at::Tensor step(LossClosure /*closure*/) override {
    for (const at::Tensor& weight : param_groups()[0].params())
      weight.data().sub_(weight.grad(), param_groups()[0].options().get_lr());
    return {};
  }
  void save(torch::serialize::OutputArchive& archive) const override { archive.write("version", torch::ones({})); }
  void load(torch::serialize::InputArchive& /*archive*/) override {}
};

class Adapters : public LibraryTest {
 protected:
  static std::unique_ptr<torch::optim::Optimizer> sgd(int kind, const Tensors& parameters, double rate) {
    if (kind == 0) return std::make_unique<SGD>(parameters, SGDOptions{.lr = rate});
    if (kind == 1) return std::make_unique<torch::optim::SGD>(parameters, rate);
    return std::make_unique<Homemade>(parameters, rate);
  }
  static torch::nn::Linear one_weight(double value, at::ScalarType type) {
    torch::nn::Linear model(torch::nn::LinearOptions(1, 1).bias(false));
    torch::nn::init::constant_(model->weight, value);
    model->to(device(), type);
    return model;
  }
  // Each step has a scaler of its own.
  static void take_step(torch::optim::Optimizer& optimizer, const at::Tensor& loss) {
    GradScaler scaler(device(), {.init_scale = 1});
    scaler.scale(loss).backward();
    scaler.step(optimizer);
  }

  Scratch scratch;
};
AMPGUARD_RUN_ON_EACH_BACKEND(Adapters);

// Each step is a quarter of the gap between two bf16 numbers.
TEST_P(Adapters, MastersOutliveScalersAndTrainersAndAreSavedWithTheOptimizerAlone) {
  for (const int kind : {0, 1, 2}) {
    for (int run = 0; run < 8; ++run) {
      torch::nn::Linear model = one_weight(1, at::kBFloat16);
      const auto optimizer = sgd(kind, model->parameters(), 0x1p-10);
      if (run > 0) Checkpoint().add("model", model).add("optimizer", *optimizer).load(scratch / "run");
      take_step(*optimizer, model->weight.sum());
      Trainer(model, *optimizer, [&](const Batch& /*batch*/) { return model->weight.sum(); }).train_batch({});
      Checkpoint().add("model", model).add("optimizer", *optimizer).save(scratch / "run");
      if (run == 7) EXPECT_EQ(model->weight.item<double>(), 1 - 0x1p-6) << kind;
    }
  }
}

// The file is of one step from 1, at this rate and on a gradient of 1.
TEST_P(Adapters, MastersThatAFileHoldsUnderTheScalersNameReachTheOptimizer) {
  torch::nn::Linear model = one_weight(0, at::kBFloat16);
  torch::optim::SGD optimizer(model->parameters(), 0x1p-10);
  GradScaler scaler(device(), {.init_scale = 1});
  Checkpoint checkpoint;
  checkpoint.add("model", model).add("optimizer", optimizer).add("scaler", scaler);
  checkpoint.load("lib/testing/saved/scalers_masters_v1.safetensors");
  cast_weights(*model, at::kFloat);
  EXPECT_EQ(model->weight.item<double>(), 1 - 0x1p-10);
}

TEST_P(Adapters, ClippingOutlivesTheTrainerThatSetItButNotTheOptimizer) {
  for (const int kind : {0, 1, 2}) {
    torch::nn::Linear model = one_weight(0, at::kFloat);
    const auto loss = [&](const Batch& /*batch*/) { return model->weight.sum() * 8; };
    const auto optimizer = sgd(kind, model->parameters(), 1);
    Trainer(model, *optimizer, loss, {.max_grad_value = 1}).train_batch({});
    Trainer(model, *optimizer, loss).train_batch({});
    take_step(*optimizer, loss({}));
    take_step(*sgd(kind, model->parameters(), 1), loss({}));
    EXPECT_EQ(model->weight.item<double>(), -11) << kind;
  }
}

TEST_P(Adapters, ACastLeavesTheLostBitsInTheMasters) {
  for (const int kind : {0, 1}) {
    torch::nn::Linear model = one_weight(1 + 0x1p-12, at::kFloat);
    const auto optimizer = sgd(kind, model->parameters(), 0x1p-14);
    take_step(*optimizer, model->weight.sum());
    for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
      cast_weights(*model, type);
      take_step(*optimizer, model->weight.sum());
    }
    cast_weights(*model, at::kFloat);
    EXPECT_EQ(model->weight.item<double>(), 1 + 0x1p-14) << kind;
  }
}

TEST_P(Adapters, AScalerKeepsNoFinishedModelAlive) {
  GradScaler scaler(device(), {.init_scale = 1});
  for (const int kind : {0, 1, 2}) {
    const auto memory = [&] {
      torch::nn::Linear model = one_weight(0, at::kHalf);
      const auto optimizer = sgd(kind, model->parameters(), 1);
      scaler.scale(model->weight.sum()).backward();
      scaler.step(*optimizer);
      scaler.update();
      return model->weight.storage().getWeakStorageImpl();
    }();
    // A thread of autograd's may still be letting go of the pass.
    torch::ones({}, device()).requires_grad_().neg().backward();
    EXPECT_TRUE(memory.expired()) << kind;
  }
}

TEST_P(Adapters, RefuseAStepThatWouldBeLost) {
  for (const int kind : {0, 1}) {
    const at::Tensor memory = torch::zeros({3}, at::device(device()).dtype(at::kHalf));
    const Tensors both = {memory.slice(0, 1, 3).detach().requires_grad_(),
                          memory.slice(0, 0, 2).detach().requires_grad_()};
    EXPECT_ERROR("over the same memory", take_step(*sgd(kind, both, 1), (both[0] + both[1]).sum()));
    EXPECT_TENSORS(memory, torch::zeros({3}));

    torch::nn::Linear model = one_weight(10, at::kFloat);
    const SwappedWeights averaged(model, {{"weight", torch::full({1, 1}, 5.0)}});
    EXPECT_ERROR("step() while a SwappedWeights", take_step(*sgd(kind, model->parameters(), 1), model->weight.sum()));
  }
}

// With a momentum of 0.5, two steps on a gradient of 1 move a weight by 1 and by 1.5.
TEST_P(Adapters, ATiedWeightIsSteppedOnce) {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    torch::nn::Linear model = one_weight(0, type);
    model->register_parameter("tied", model->weight);
    torch::optim::SGD optimizer(model->parameters(), torch::optim::SGDOptions(1).momentum(0.5));
    take_step(optimizer, model->weight.sum());
    optimizer.zero_grad();
    Trainer(model, optimizer, [&](const Batch& /*batch*/) { return model->weight.sum(); }).train_batch({});
    EXPECT_EQ(model->weight.item<double>(), -2.5) << type;
    EXPECT_TRUE(optimizer.param_groups()[0].params().at(1).is_same(model->weight));
  }
}

TEST_P(Adapters, AParameterInTwoGroupsIsRefusedUntilItLeavesOne) {
  for (const int kind : {0, 1, 2}) {
    torch::nn::Linear model = one_weight(0, at::kFloat);
    const auto loss = [&](const Batch& /*batch*/) { return model->weight.sum(); };
    const auto optimizer = sgd(kind, model->parameters(), 1);
    optimizer->param_groups().emplace_back(model->parameters(), optimizer->defaults().clone());
    EXPECT_ERROR("'group1.parameter0' is already in a group, as 'group0.parameter0'", take_step(*optimizer, loss({})));
    EXPECT_ERROR("is already in a group", Trainer(model, *optimizer, loss).train_batch({}));
    optimizer->param_groups().pop_back();
    optimizer->zero_grad();
    take_step(*optimizer, loss({}));
    EXPECT_EQ(model->weight.item<double>(), -1) << kind;
  }
  Slope model(device());
  EXPECT_ERROR("is already in a group", model.optimizer.add_param_group(model.parameters()));
  EXPECT_ERROR(
      "holds another optimizer's options",
      model.optimizer.add_param_group({{at::ones({1}, device())}, std::make_unique<torch::optim::AdagradOptions>(1)}));
  EXPECT_EQ(model.optimizer.param_groups().size(), 1);
}

TEST_P(Adapters, ASkippedStepDoesNotBeginTheEma) {
  Slope model(device());
  model.optimizer.enable_ema(0.5);
  (model.weight.sum() * INFINITY).backward();
  model.optimizer.step();
  load_weights(model, {{"weight", torch::full({1}, 5.0)}});
  EXPECT_EQ(model.optimizer.ema_weights()["weight"].item<double>(), 5);
}

}  // namespace
}  // namespace ampguard::testing
