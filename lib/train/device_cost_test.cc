// What the Trainer asks of a GPU: how often it waits, what it launches, and that running ahead changes no result.
#include <torch/torch.h>

#include "ampguard/ampguard.h"
#include "ampguard/testing/device_cost.h"
#include "ampguard/testing/expect.h"
#include "ampguard/testing/on_backend.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;

class DeviceCost : public SimulatedTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(DeviceCost);

TEST_P(DeviceCost, AMicroBatchWaitsOnce) {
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
        EXPECT_EQ(count_of(simulator::waits, [&] { trainer.train_batch(batch); }), 1)
            << "batch " << index << " of windows of " << accumulate << (stock ? ", stock" : "");
      }
      EXPECT_EQ(trainer.applied_steps(), (9 / accumulate) - 1);
    }
  }
}

TEST_P(DeviceCost, ABadBatchWaitsAgainOnlyIfTheRestOfItsWindowIsStepped) {
  for (const bool stock : {false, true}) {
    for (const int64_t accumulate : {1, 2}) {
      Blocks model(2, device());
      const auto optimizer = optimizer_for(model, stock);
      Trainer trainer(model, *optimizer, model.loss_function(),
                      {.accumulate = accumulate, .on_bad_batch = BadBatchPolicy::kSilent});
      for (const Batch& bad : {batch_of(device(), 3, 1, NAN), batch_of(device(), 3, 1e20)}) {
        if (accumulate == 2) trainer.train_batch(batch_of(device()));
        EXPECT_EQ(count_of(simulator::waits, [&] { trainer.train_batch(bad); }), accumulate) << stock;
      }
      EXPECT_EQ(trainer.applied_steps(), accumulate == 2 ? 2 : 0);
    }
  }
}

TEST_P(DeviceCost, AnInputThatNeedsAGradientAddsNoWait) {
  Blocks model(2, device());
  const auto optimizer = optimizer_for(model, false);
  Trainer trainer(model, *optimizer, model.loss_function());
  const Batch batch = batch_of(device());
  batch[0].requires_grad_();
  for (int index = 0; index < 2; ++index) EXPECT_EQ(count_of(simulator::waits, [&] { trainer.train_batch(batch); }), 1);
  EXPECT_TRUE(batch[0].grad().defined());
}

TEST_P(DeviceCost, ACallbackThatNeedsNumbersInTheMiddleOfAStepAddsItsWaits) {
  const auto waits_with = [](const Callbacks& callbacks) {
    Blocks model(2, device());
    const auto optimizer = optimizer_for(model, false);
    Trainer trainer(model, *optimizer, model.loss_function(), {.callbacks = callbacks});
    const Batch batch = batch_of(device());
    return count_of(simulator::waits, [&] { trainer.train_batch(batch); });
  };
  EXPECT_EQ(waits_with({.on_step = [](const StepResult& step) { EXPECT_GT(step.grad_norm(), 0); }}), 1);
  EXPECT_EQ(waits_with({.veto = [](const Batch&, double) { return false; }}), 2);
  EXPECT_EQ(waits_with({.before_step = [](const NamedTensors&) {}}), 2);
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
    EXPECT_EQ(count_of(simulator::waits, [&] { trainer.train_batch(batch); }), 1) << index;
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
  // Of each micro-batch in a window that is applied and one that is skipped, less those of the model itself.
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

class RunningAhead : public CudaTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(RunningAhead);

// A veto makes the Trainer see each loss before backward.
TEST_P(RunningAhead, GivesWhatWaitingForEachLossGives) {
  const auto run = [](bool waits, bool stock, int64_t accumulate, bool starts_infinite) {
    Blocks model(2, device());
    if (starts_infinite) model.named_buffers()["layers.3.running_var"].fill_(INFINITY);
    const auto optimizer = optimizer_for(model, stock);
    TrainerOptions options{.accumulate = accumulate,
                           .scaler = {{.init_scale = 4, .growth_interval = 2}},
                           .on_bad_batch = BadBatchPolicy::kSilent};
    if (waits) options.callbacks.veto = [](const Batch&, double) { return false; };
    Trainer trainer(model, *optimizer, model.loss_function(), options);
    std::string story;
    // Seven kinds, so that each comes at every place in a window.
    for (int64_t index = 0; index < 7 * accumulate; ++index) {
      const int64_t kind = index % 7;
      const BatchResult result = trainer.train_batch(
          batch_of(device(), 3 + (index % 2), kind == 1 ? 1e20 : 1, kind == 3 ? NAN : 1, kind == 5 ? INFINITY : 1));
      story += c10::str(static_cast<int>(result.status), " ", *result.loss, " ", trainer.scaler().get_scale(), "\n");
      if (result.step) story += c10::str(*result.step, "\n");
      if (kind == 1) {
        EXPECT_EQ(result.status, BatchStatus::kNonFiniteStatistics);
      }
    }
    EXPECT_GT(trainer.applied_steps(), 0);
    return std::pair(story, state_of(model));
  };
  for (const bool stock : {false, true}) {
    for (const auto& [accumulate, starts_infinite] : {std::pair(1, false), {3, false}, {1, true}, {2, true}}) {
      SCOPED_TRACE(c10::str(stock, " ", accumulate, " ", starts_infinite));
      const auto [story, state] = run(false, stock, accumulate, starts_infinite);
      const auto [expected_story, expected_state] = run(true, stock, accumulate, starts_infinite);
      EXPECT_EQ(story, expected_story);
      EXPECT_TENSORS(state, expected_state);
    }
  }
}

TEST_P(RunningAhead, AStepThatIsCalledOffLeavesMastersAveragesSchedulesAndRetriesAlone) {
  const auto run = [](bool waits, at::ScalarType type, int64_t accumulate) {
    Blocks model(2, device());
    model.to(type);
    Adam optimizer(model.named_parameters(), {.lr = 0.01});
    optimizer.enable_ema(0.5);
    torch::optim::StepLR schedule(optimizer, 1, 0.9);
    TrainerOptions options{.accumulate = accumulate,
                           .scaler = {{.init_scale = 4, .growth_interval = 2}},
                           .scheduler = &schedule,
                           .on_bad_batch = BadBatchPolicy::kSilent,
                           .retry_overflow = true};
    if (waits) options.callbacks.veto = [](const Batch&, double) { return false; };
    // The gradient overflows the first time that a batch asks for it, so that its retry succeeds.
    bool overflows = false;
    const auto loss = [&](const Batch& batch) {
      const at::Tensor factor = torch::full({}, std::exchange(overflows, false) ? INFINITY : 1, device());
      return model.loss({batch[0], batch[1], factor});
    };
    Trainer trainer(model, optimizer, loss, options);
    for (int64_t index = 0; index < 5 * accumulate; ++index) {
      overflows = index % 5 == 3;
      trainer.train_batch(batch_of(device(), 3, 1, index % 5 == 1 ? NAN : 1));
    }
    // Only a window whose every batch is left out goes without a step.
    EXPECT_EQ(trainer.applied_steps(), accumulate == 1 ? 4 : 5);
    return std::tuple(trainer.scaler().get_scale(), state_of(model), optimizer.master_weights(),
                      optimizer.ema_weights());
  };
  for (const at::ScalarType type : {at::kFloat, at::kHalf, at::kBFloat16}) {
    for (const int64_t accumulate : {1, 2}) {
      SCOPED_TRACE(c10::str(type, " ", accumulate));
      const auto [scale, state, masters, average] = run(false, type, accumulate);
      const auto [expected_scale, expected_state, expected_masters, expected_average] = run(true, type, accumulate);
      EXPECT_EQ(scale, expected_scale);
      EXPECT_TENSORS(state, expected_state);
      EXPECT_TENSORS(masters, expected_masters);
      EXPECT_TENSORS(average, expected_average);
    }
  }
}

TEST_P(RunningAhead, LeavesTheSumsOfOtherTypesAndLayoutsAsTheyWere) {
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

TEST_P(RunningAhead, LeavesNothingOfABadBatchInAGradientThatIsNotItsOwn) {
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

TEST_P(RunningAhead, BeforeStepSeesOnlyWhatCounts) {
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

TEST_P(RunningAhead, AnErrorInBackwardCountsOnlyIfTheLossIsFinite) {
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
