// Tests what the Trainer asks of a GPU: how often it waits, what it launches, and what a bad batch leaves there.
#include <torch/torch.h>

#include "ampguard/ampguard.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/device_cost.h"
#include "ampguard/testing/on_backend.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;

class DeviceCost : public SimulatedTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(DeviceCost);

TEST_P(DeviceCost, AMicroBatchAndAStepEachWaitOnce) {
  for (const bool stock : {false, true}) {
    for (const int64_t accumulate : {1, 3}) {
      Blocks model(2, device());
      const auto optimizer = optimizer_for(model, stock);
      torch::optim::StepLR schedule(*optimizer, 1);
      Trainer trainer(
          model, *optimizer, model.loss_function(),
          {.precision = at::kHalf, .accumulate = accumulate, .scaler = {{.init_scale = 4}}, .scheduler = &schedule});
      for (int index = 0; index < 9; ++index) {
        const Batch batch = batch_of(device(), 3, 1, 1, index == 4 ? INFINITY : 1);
        EXPECT_EQ(count_of(simulator::waits, [&] { trainer.train_batch(batch); }),
                  (index + 1) % accumulate == 0 ? 2 : 1)
            << "batch " << index << " of windows of " << accumulate << (stock ? ", stock" : "");
      }
      EXPECT_EQ(trainer.applied_steps(), (9 / accumulate) - 1);
    }
  }
}

TEST_P(DeviceCost, ABadBatchWaitsNoMoreThanAGoodOne) {
  for (const bool stock : {false, true}) {
    for (const int64_t accumulate : {1, 2}) {
      Blocks model(2, device());
      const auto optimizer = optimizer_for(model, stock);
      Trainer trainer(model, *optimizer, model.loss_function(),
                      {.accumulate = accumulate, .on_bad_batch = BadBatchPolicy::kSilent});
      for (const Batch& bad : {batch_of(device(), 3, 1, NAN), batch_of(device(), 3, 1e20)}) {
        if (accumulate == 2) trainer.train_batch(batch_of(device()));
        EXPECT_EQ(count_of(simulator::waits, [&] { trainer.train_batch(bad); }), 2) << stock;
      }
      EXPECT_EQ(trainer.applied_steps(), accumulate == 2 ? 2 : 0);
    }
  }
}

TEST_P(DeviceCost, OfTheCallbacksOnlyBeforeStepAddsAWait) {
  const auto waits_with = [](const Callbacks& callbacks) {
    Blocks model(2, device());
    const auto optimizer = optimizer_for(model, false);
    Trainer trainer(model, *optimizer, model.loss_function(), {.callbacks = callbacks});
    const Batch batch = batch_of(device());
    return count_of(simulator::waits, [&] { trainer.train_batch(batch); });
  };
  EXPECT_EQ(waits_with({.on_step = [](const StepResult& step) { EXPECT_GT(step.grad_norm(), 0); }}), 2);
  EXPECT_EQ(waits_with({.veto = [](const Batch&, double) { return false; }}), 2);
  EXPECT_EQ(waits_with({.before_step = [](const NamedTensors&) {}}), 3);
}

TEST_P(DeviceCost, AveragesMastersAndKeptBatchesAddNoWait) {
  Blocks model(2, device());
  model.to(at::kBFloat16);
  Adam optimizer(model.named_parameters(), {.lr = 0.01});
  optimizer.enable_ema(0.5);
  Trainer trainer(model, optimizer, model.loss_function(),
                  {.accumulate = 2, .swa = SwaOptions{}, .retry_overflow = true, .max_grad_norm = 1});
  for (int index = 0; index < 6; ++index) {
    const Batch batch = batch_of(device());
    EXPECT_EQ(count_of(simulator::waits, [&] { trainer.train_batch(batch); }), 1 + (index % 2)) << index;
  }
  EXPECT_EQ(trainer.applied_steps(), 3);
}

// Each time that cuDNN builds its dropout state, the host waits for the seed.
TEST_P(DeviceCost, AnRnnsDropoutIsSeededAgainOnlyUnderRepeatable) {
  const auto waits_in_epochs = [](double between_layers, double after_them) {
    nn::LSTM model(nn::LSTMOptions(3, 3).num_layers(2).dropout(between_layers));
    model->to(device());
    Adam optimizer(model->named_parameters());
    const auto loss = [&](const Batch& batch) {
      return torch::dropout(std::get<0>(model(batch[0])), after_them, model->is_training()).sum();
    };
    Trainer trainer(model, optimizer, loss, {.accumulate = 2, .retry_overflow = true});
    const std::vector<Batch> batches(4, {torch::ones({2, 1, 3}, device())});
    trainer.fit(batches);
    return count_of(simulator::waits, [&] {
      trainer.validate(batches);
      trainer.fit(batches, {.epochs = 3});
    });
  };
  EXPECT_EQ(waits_in_epochs(0.5, 0), waits_in_epochs(0, 0) + 8);
  // The back end's scope holds a Repeatable, and puts this setting back.
  at::globalContext().setDeterministicAlgorithms(false, false);
  for (const double after_them : {0.0, 0.5})
    EXPECT_EQ(waits_in_epochs(0.5, after_them), waits_in_epochs(0, after_them));
}

TEST_P(DeviceCost, ItsLaunchesDoNotGrowWithTheModel) {
  // Counts the launches of each micro-batch in an applied and in a skipped window, less those of the model itself.
  const auto launches_with = [](int blocks, int64_t accumulate, bool shows_gradients) {
    Blocks model(blocks, device());
    const auto optimizer = optimizer_for(model, false);
    TrainerOptions options{.accumulate = accumulate};
    if (shows_gradients) options.callbacks.before_step = [](const NamedTensors&) {};
    Trainer trainer(model, *optimizer, model.loss_function(), options);
    const Batch good = batch_of(device());
    const Batch overflowing = batch_of(device(), 3, 1, 1, INFINITY);
    const int64_t of_the_model = count_of(simulator::launches, [&] { model.loss(good).mean.backward(); });
    std::vector<int64_t> launches;
    for (int64_t index = -accumulate; index < 2 * accumulate; ++index) {
      const int64_t all =
          count_of(simulator::launches, [&] { trainer.train_batch(index < accumulate ? good : overflowing); });
      if (index >= 0) launches.push_back(all - of_the_model);
    }
    EXPECT_EQ(trainer.applied_steps(), 2);
    return launches;
  };
  for (const int64_t accumulate : {1, 3}) {
    for (const bool shows_gradients : {false, true}) {
      const std::vector<int64_t> of_small = launches_with(2, accumulate, shows_gradients);
      const std::vector<int64_t> of_large = launches_with(20, accumulate, shows_gradients);
      // A table of gradients is sent only if they have moved, and before_step has a second.
      for (size_t index = 0; index < of_small.size(); ++index)
        EXPECT_LE(of_large[index], of_small[index] + 2) << accumulate << " " << shows_gradients << " " << index;
    }
  }
}

TEST_P(DeviceCost, NorDoThoseAroundAStockOptimizersStep) {
  const auto launches_with = [](int blocks, at::ScalarType type) {
    Blocks model(blocks, device());
    model.to(type);
    model.transpose_in_memory();
    Idle optimizer(model);
    Trainer trainer(model, optimizer, model.loss_function(),
                    {.accumulate = 2, .scaler = {{.init_scale = 1}}, .max_grad_norm = 1e-6, .max_grad_value = 1e-8});
    const Batch batch = batch_of(device(), 8);
    const int64_t of_the_model = count_of(simulator::launches, [&] { model.loss(batch).mean.backward(); });
    const int64_t all = count_of_second_window(simulator::launches, trainer, batch);
    EXPECT_EQ(trainer.applied_steps(), 2);
    return all - (2 * of_the_model);
  };
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kDouble})
    EXPECT_LE(launches_with(12, type), launches_with(2, type) + 1) << type;
}

class BadBatchOnAGpu : public CudaTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(BadBatchOnAGpu);

TEST_P(BadBatchOnAGpu, LeavesTheSumsOfOtherTypesAndLayoutsAsTheyWere) {
  for (const bool sparse : {false, true}) {
    nn::Embedding table(nn::EmbeddingOptions(2, 1).sparse(sparse)._weight(torch::zeros({2, 1}, at::kDouble)));
    table->to(device());
    torch::optim::SGD optimizer(table->parameters(), 1);
    const at::Tensor row = torch::ones({1}, at::device(device()).dtype(at::kLong));
    Trainer trainer(table, optimizer, [&](const Batch& batch) { return (table(row).sum() + 1) * batch[0]; },
                    {.accumulate = 3, .on_bad_batch = BadBatchPolicy::kSilent});
    for (const float factor : {2.0F, 4.0F, NAN}) trainer.train_batch({torch::full({}, factor, device())});
    EXPECT_TENSORS(table->weight, torch::tensor({{0.0}, {-3.0}}));
  }
}

TEST_P(BadBatchOnAGpu, LeavesNothingInAGradientThatIsNotItsOwn) {
  const auto options = at::device(device()).requires_grad(true);
  const at::Tensor weight = torch::ones({}, options);
  const at::Tensor temperature = torch::ones({}, options);
  nn::Module model;
  SGD optimizer({{"weight", weight}}, {.lr = 0});
  Trainer trainer(model, optimizer, [&](const Batch& batch) { return weight * temperature * batch[0]; },
                  {.on_bad_batch = BadBatchPolicy::kSilent});
  const auto train_on = [&](float factor) { trainer.train_batch({torch::full({}, factor, device())}); };
  train_on(NAN);
  EXPECT_FALSE(temperature.grad().defined());
  train_on(2);
  const at::Tensor held = temperature.grad();
  for (const float factor : {NAN, 3.0F, INFINITY}) train_on(factor);
  EXPECT_EQ(held.item<double>(), 5);
  EXPECT_TRUE(held.is_same(temperature.grad()));
}

TEST_P(BadBatchOnAGpu, IsNotInWhatBeforeStepSees) {
  const at::Tensor weight = torch::ones({}, at::device(device()).requires_grad(true));
  nn::Module model;
  SGD optimizer({{"weight", weight}}, {.lr = 0});
  std::vector<double> seen;
  const auto note = [&](const NamedTensors& gradients) { seen.push_back(gradients["weight"].item<double>()); };
  // A bad batch here has a finite gradient, so only its loss gives it away.
  Trainer trainer(model, optimizer, [&](const Batch& batch) { return (weight * batch[0]) + batch[1]; },
                  {.accumulate = 2, .on_bad_batch = BadBatchPolicy::kSilent, .callbacks = {.before_step = note}});
  for (const auto& [slope, offset] : {std::pair(1, 0.0F), {3, 0}, {5, 0}, {7, NAN}, {9, NAN}, {11, NAN}})
    trainer.train_batch({torch::full({}, slope, device()), torch::full({}, offset, device())});
  EXPECT_THAT(seen, ::testing::ElementsAre(2, 5));
}

TEST_P(BadBatchOnAGpu, GetsNoBackwardPass) {
  const at::Tensor weight = torch::ones({}, at::device(device()).requires_grad(true));
  weight.register_hook([](const at::Tensor&) { throw std::runtime_error("from the hook"); });
  nn::Module model;
  SGD optimizer({{"weight", weight}});
  Trainer trainer(model, optimizer, [&](const Batch& batch) { return weight * batch[0]; },
                  {.on_bad_batch = BadBatchPolicy::kSilent});
  EXPECT_EQ(trainer.train_batch({torch::full({}, NAN, device())}).status, BatchStatus::kNonFiniteLoss);
  EXPECT_ERROR("from the hook", trainer.train_batch({torch::ones({}, device())}));
}

}  // namespace
}  // namespace ampguard::testing
