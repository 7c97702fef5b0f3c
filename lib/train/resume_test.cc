#include <torch/torch.h>

#include "ampguard/ampguard.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;

struct Rows : torch::data::Dataset<Rows> {
  torch::data::Example<> get(size_t index) override {
    // The noise is drawn as each row is loaded, as an augmentation's is.
    const at::Tensor row = (torch::arange(4.0) * static_cast<double>(index)).sin() + (torch::rand({4}) / 10);
    if (index == 5) return {row, torch::full({1}, NAN)};
    // Its gradient, about 500 times the scale, overflows fp16 on any device for as long as the scale is above 128.
    if (index == 11) return {row, torch::full({1}, 1000.0)};
    return {row, row.sum(0, /*keepdim=*/true)};
  }
  std::optional<size_t> size() const override { return 20; }
};

enum class Variant { kAutocastAdamW, kNarrowWeightsWithRetry, kStockAdamOnNarrowWeights };

// This run has a bit of everything: shuffling, dropout, BatchNorm, a NaN loss, overflows, a schedule, EMA and SWA.
struct Experiment {
  Experiment(at::Device device, Variant variant, TrainerOptions options = {.accumulate = 2}, int64_t width = 8)
      : model(nn::Linear(4, width), nn::BatchNorm1d(width), nn::Dropout(0.2), nn::Linear(width, 1)) {
    model->to(device);
    if (variant != Variant::kAutocastAdamW) cast_weights(*model, at::kHalf);
    if (variant == Variant::kStockAdamOnNarrowWeights) {
      optimizer = std::make_unique<torch::optim::Adam>(model->parameters(), 0.05);
    } else {
      auto ours = std::make_unique<AdamW>(model->named_parameters(), AdamWOptions{.lr = 0.05, .max_grad_norm = 1});
      ours->enable_ema(0.9);
      optimizer = std::move(ours);
    }
    options.precision = at::kHalf;
    options.scaler = {.init_scale = 1024, .growth_interval = 2};
    options.scheduler = &scheduler.emplace(*optimizer, 2, 0.5);
    options.swa = {.start_epoch = 2, .lr = 0.01, .anneal_epochs = 2};
    options.on_bad_batch = BadBatchPolicy::kSilent;
    options.retry_overflow = variant == Variant::kNarrowWeightsWithRetry;
    const auto loss = [this, device](const Batch& batch) {
      return torch::mse_loss(model->forward(batch[0].to(device)), batch[1].to(device));
    };
    trainer.emplace(*model, *optimizer, loss, options);
  }

  void fit(const std::function<void()>& once_the_loader_is_built = [] {}) {
    const auto loader = torch::data::make_data_loader(Rows().map(torch::data::transforms::Stack<>()), 4);
    once_the_loader_is_built();
    trainer->fit(Batches::from(*loader), {.epochs = 4});
  }

  // LibTorch's archive of a stock optimizer holds addresses, so its bytes differ from run to run.
  NamedTensors everything(const Scratch& scratch) const {
    trainer->save(scratch / "everything");
    NamedTensors all = read_checkpoint(scratch / "everything");
    if (all.contains("optimizer/stock/archive")) all.erase("optimizer/stock/archive");
    return all;
  }

  nn::Sequential model;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  std::optional<torch::optim::StepLR> scheduler;
  std::optional<Trainer> trainer;
};

class Resuming : public LibraryTest {
 protected:
  Scratch scratch;
};
AMPGUARD_RUN_ON_EACH_BACKEND(Resuming);

TEST_P(Resuming, FromAnyBatchEqualsTheUnbrokenRunBitForBit) {
  for (const auto variant :
       {Variant::kAutocastAdamW, Variant::kNarrowWeightsWithRetry, Variant::kStockAdamOnNarrowWeights}) {
    std::optional<Experiment> unbroken;
    int saves = 0;
    const auto save = [&](const auto&... /*event*/) { unbroken->trainer->save(scratch / std::to_string(saves++)); };
    std::vector<double> scales = {1024};
    const auto note_scale = [&](const StepResult& /*step*/) {
      scales.push_back(unbroken->trainer->scaler().get_scale());
    };
    unbroken.emplace(
        device(), variant,
        TrainerOptions{.accumulate = 2, .callbacks = {.on_batch = save, .on_step = note_scale, .on_epoch = save}});
    unbroken->fit(save);
    save();
    const NamedTensors expected = unbroken->everything(scratch);
    ASSERT_GE(unbroken->trainer->applied_steps(), 5);
    ASSERT_FALSE(std::ranges::is_sorted(scales)) << "the scale never fell";
    ASSERT_EQ(unbroken->trainer->average().count(), 2);

    for (int point = 0; point < saves; ++point) {
      SCOPED_TRACE(c10::str("variant ", static_cast<int>(variant), ", save ", point));
      Experiment resumed(device(), variant);
      resumed.trainer->load(scratch / std::to_string(point));
      resumed.fit();
      EXPECT_TENSORS(resumed.everything(scratch), expected);
    }
  }
}

TEST_P(Resuming, KeepsAnOpenWindowOfSparseGradients) {
  nn::Embedding table(nn::EmbeddingOptions(3, 1).sparse(true));
  nn::init::zeros_(table->weight);
  table->to(device());
  SGD optimizer(table->named_parameters(), {.lr = 1});
  const auto loss = [&](const Batch& batch) { return table(batch[0].to(device())).sum(); };
  Trainer first(*table, optimizer, loss, {.accumulate = 2});
  first.train_batch({torch::tensor({0, 0, 2})});
  first.save(scratch / "open");
  Trainer second(*table, optimizer, loss, {.accumulate = 2});
  second.load(scratch / "open");
  second.train_batch({torch::tensor({2, 1})});
  EXPECT_TENSORS(table->weight.flatten(), torch::tensor({-3 * 2.0, -2 * 1.0, (-3 * 1.0) - (2 * 1)}) / 5,
                 {.relative = 1e-6});
}

TEST_P(Resuming, KeepsParametersOutsideTheModelAndUnusualBuffers) {
  nn::Linear model(1, 1);
  const at::Tensor cache = model->register_buffer("cache", torch::zeros({1}));
  model->to(device());
  const at::Tensor expanded = model->register_buffer("expanded", torch::arange(3, device()).expand({2, 3}));
  const at::Tensor temperature = torch::ones({1}, device()).requires_grad_();
  SGD optimizer(model->named_parameters());
  optimizer.add_group({{"temperature", temperature}});
  Trainer trainer(*model, optimizer, [&](const Batch& batch) { return model(batch[0]) * temperature; });
  cache.set_data(torch::ones({4}, device()));
  trainer.save(scratch / "run");

  cache.set_data(torch::zeros({1}, device()));
  temperature.data().fill_(5);
  trainer.load(scratch / "run");
  EXPECT_TENSORS(cache, torch::ones({4}));
  EXPECT_TENSORS(expanded, torch::arange(3).expand({2, 3}));
  EXPECT_EQ(temperature.item<double>(), 1);
}

TEST_P(Resuming, RefusesAFileOfAnotherRunAndChangesNothing) {
  Experiment target(device(), Variant::kAutocastAdamW);
  const auto expect_refusal = [&](const Experiment& source, const std::string& cause) {
    source.trainer->save(scratch / "other");
    const NamedTensors before = target.everything(scratch);
    EXPECT_ERROR(cause, target.trainer->load(scratch / "other"));
    EXPECT_THROW(target.trainer->load(scratch / "other"), CheckpointError);
    EXPECT_TENSORS(target.everything(scratch), before);
  };
  expect_refusal({device(), Variant::kAutocastAdamW, {.accumulate = 2}, 9},
                 "'model/0.weight' is Float[9, 4], not Float[8, 4]");
  expect_refusal({device(), Variant::kAutocastAdamW, {.accumulate = 3}},
                 "the option accumulate at 3, and this Trainer has 2");
  expect_refusal({device(), Variant::kStockAdamOnNarrowWeights}, "is Half[8, 4], not Float[8, 4]");
  Experiment two_groups(device(), Variant::kAutocastAdamW);
  dynamic_cast<AdamW&>(*two_groups.optimizer).add_group({{"extra", torch::ones({1}, device())}});
  expect_refusal(two_groups, "a parameter group 1, which the optimizer lacks");
  const Experiment one_left_out(device(), Variant::kAutocastAdamW);
  one_left_out.optimizer->param_groups()[0].params().pop_back();
  expect_refusal(one_left_out, "has no 'optimizer/parameter/3.bias/counts'");
}

// Never save this file again: it stands for what users have stored. In it one weight, from 0, has had a step of SGD
// at rate 1 and momentum 0.5 on the gradients 1 and 3, and the open window of two holds a gradient of 6.
TEST_P(Resuming, LoadsFormatVersion1) {
  nn::Linear model(nn::LinearOptions(1, 1).bias(false));
  model->to(device());
  SGD optimizer(model->named_parameters());
  Trainer trainer(*model, optimizer, [&](const Batch& batch) { return model(batch[0]).sum(); },
                  {.precision = at::kHalf, .accumulate = 2});
  trainer.load("lib/testing/saved/trainer_v1.safetensors");
  EXPECT_EQ(model->weight.item<double>(), -2);
  EXPECT_EQ(trainer.scaler().state(), (GradScalerState{.scale = 256, .clean_streak = 1}));
  EXPECT_EQ(trainer.train_batch({torch::full({1}, 2.0, device())}).index, 3);
  EXPECT_EQ(model->weight.item<double>(), -2 - ((0.5 * 2) + 4));
}

TEST(RepeatableResults, AreAskedForInsideTheScopeAlone) {
  at::Context& libtorch = at::globalContext();
  libtorch.setBenchmarkCuDNN(true);
  setenv("CUBLAS_WORKSPACE_CONFIG", ":0:0", /*overwrite=*/1);
  EXPECT_ERROR("CUBLAS_WORKSPACE_CONFIG must be unset, :4096:8 or :16:8", const Repeatable refused);
  unsetenv("CUBLAS_WORKSPACE_CONFIG");
  const auto put_twice = [] { torch::zeros({1}).put_(torch::tensor({0, 0}), torch::ones({2})); };
  {
    const Repeatable repeatable;
    EXPECT_STREQ(std::getenv("CUBLAS_WORKSPACE_CONFIG"), ":4096:8");
    EXPECT_TRUE(libtorch.deterministicCuDNN());
    EXPECT_FALSE(libtorch.benchmarkCuDNN());
    EXPECT_ERROR("does not have a deterministic implementation", put_twice());
    const Repeatable lenient({.warn_only = true});
    EXPECT_NO_THROW(put_twice());
  }
  EXPECT_FALSE(libtorch.deterministicAlgorithms() || libtorch.deterministicCuDNN());
  EXPECT_TRUE(libtorch.benchmarkCuDNN());
  libtorch.setBenchmarkCuDNN(false);
}

}  // namespace
}  // namespace ampguard::testing
