#include "ampguard/train/trainer.h"

#include <torch/torch.h>

#include "ampguard/optim/optimizers.h"
#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/reference.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/warnings.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Batches are {gradient, count, loss}. A forward pass also counts itself in a buffer.
struct Scripted : nn::Module {
  std::optional<Loss> operator()(const Batch& batch) {
    passes += 1;
    if (batch.empty()) return std::nullopt;
    TORCH_CHECK(batch.size() == 3, "the user's code threw");
    const at::Tensor zero = weight - weight.detach();
    if (zero.requires_grad())
      zero.register_hook([gradient = batch[0].item<float>()](const at::Tensor& scale) { return scale * gradient; });
    return Loss(zero.sum() + batch[2].item<float>(), batch[1].item<int64_t>());
  }

  at::Tensor weight = register_parameter("weight", torch::zeros({1}));
  at::Tensor passes = register_buffer("passes", torch::zeros({}));
};

Batch batch(float gradient, int64_t count = 1, float loss = 1) {
  return {torch::tensor(gradient), torch::tensor(count), torch::tensor(loss)};
}

class Training : public LibraryTest {
 protected:
  Trainer trainer_with(const TrainerOptions& options) {
    model.to(device());
    return {model, optimizer, std::ref(model), options};
  }
  double weight() const { return model.weight.item<double>(); }
  double passes() const { return model.passes.item<double>(); }

  Scripted model;
  SGD optimizer{model.named_parameters(), {.lr = 1}};
  Warnings warnings;
};
AMPGUARD_RUN_ON_EACH_BACKEND(Training);

TEST_P(Training, WeighsByCountAndGivesAShortLastWindowFullWeight) {
  const auto epochs = trainer_with({.accumulate = 2}).fit(std::vector{batch(1, 3, 2), batch(5, 1, 6), batch(10, 4, 1)});
  EXPECT_EQ(weight(), -(2 + 10));
  EXPECT_EQ(epochs[0].loss, 2);
  EXPECT_EQ(epochs[0].steps_applied, 2);
}

TEST_P(Training, AnOverflowSkipsTheWholeWindowWithItsBuffersAndSchedule) {
  torch::optim::StepLR halving(optimizer, 1, 0.5);
  halving.step();
  const double rate = optimizer.param_groups()[0].options().get_lr();
  Trainer trainer = trainer_with({.precision = at::kHalf, .accumulate = 2, .scheduler = &halving});
  EXPECT_THROW(trainer.fit(std::vector{batch(1), batch(INFINITY)}), StalledError);
  EXPECT_EQ(weight(), 0);
  EXPECT_EQ(passes(), 0);
  EXPECT_EQ(trainer.scaler().get_scale(), 32768);
  EXPECT_EQ(optimizer.param_groups()[0].options().get_lr(), rate);

  trainer.fit(std::vector{batch(1), batch(3)}, {.epochs = 2});
  EXPECT_EQ(weight(), -2 * rate);
  EXPECT_EQ(passes(), 2);
  EXPECT_EQ(optimizer.param_groups()[0].options().get_lr(), rate / 2);
}

TEST_P(Training, LeavesOutBadBatchesAndSaysWhich) {
  std::vector<BatchStatus> seen;
  Trainer trainer =
      trainer_with({.precision = at::kHalf,
                    .accumulate = 5,
                    .callbacks = {.veto = [](const Batch& /*batch*/, double loss) { return loss > 100; },
                                  .on_batch = [&](const Batch& /*batch*/,
                                                  const BatchResult& result) { seen.push_back(result.status); }}});
  trainer.fit(std::vector{Batch{}, batch(9, 1, NAN), batch(4), batch(9, 1, 101), batch(9, 0)});
  EXPECT_EQ(weight(), -4);
  EXPECT_EQ(passes(), 1);
  EXPECT_EQ(trainer.scaler().get_scale(), 65536);
  EXPECT_THAT(seen, ElementsAre(BatchStatus::kNoLoss, BatchStatus::kNonFiniteLoss, BatchStatus::kUsed,
                                BatchStatus::kVetoed, BatchStatus::kNoLoss));
  EXPECT_THAT(warnings.messages,
              ElementsAre(HasSubstr("batch 0 was left out: it has no loss"), HasSubstr("loss is nan"),
                          HasSubstr("batch 3 was left out: it was vetoed"), HasSubstr("batch 4")));
}

TEST_P(Training, CanStopAtTheFirstNanAndGoOn) {
  Trainer trainer = trainer_with({.on_bad_batch = BadBatchPolicy::kStop});
  const std::vector batches = {batch(1), batch(2, 1, NAN), batch(4)};
  EXPECT_THROW(trainer.fit(batches), BadBatchError);
  EXPECT_EQ(weight(), -1);
  trainer.fit(batches);
  EXPECT_EQ(weight(), -5);
}

TEST_P(Training, EndlessNansAndOverflowsAreErrors) {
  Trainer trainer = trainer_with({.scaler = {{.init_scale = 1, .max_overflows_at_floor = 2}},
                                  .on_bad_batch = BadBatchPolicy::kSilent,
                                  .max_non_finite_losses = 2});
  for (const Batch& fine : {batch(1, 1, NAN), batch(1), batch(1, 1, NAN)}) trainer.train_batch(fine);
  EXPECT_ERROR("2 losses in a row were not finite", trainer.train_batch(batch(1, 1, NAN)));
  trainer.train_batch(batch(NAN));
  EXPECT_THROW(trainer.train_batch(batch(NAN)), StalledError);
  EXPECT_EQ(weight(), -1);
  EXPECT_EQ(passes(), 1);
  EXPECT_THAT(warnings.messages, ::testing::IsEmpty());
}

TEST_P(Training, AnExceptionFromUserCodeLeavesTheWindowAsItWas) {
  Trainer trainer = trainer_with({.accumulate = 2});
  trainer.train_batch(batch(1));
  EXPECT_ERROR("the user's code threw", trainer.train_batch({torch::ones({})}));
  EXPECT_TRUE(trainer.train_batch(batch(3)).step.has_value());
  EXPECT_EQ(weight(), -2);
  EXPECT_EQ(passes(), 2);
}

TEST_P(Training, AnomalyDetectionReportsAnInfinityOfTheModelsOwn) {
  Trainer trainer = trainer_with({.precision = at::kHalf, .detect_anomaly = true});
  trainer.train_batch(batch(1e36));
  EXPECT_EQ(trainer.scaler().get_scale(), 32768);
  // fit() begins at the data's first batch whatever came before, and can go on after the bad one.
  const std::vector batches = {batch(1), batch(INFINITY), batch(2)};
  EXPECT_ERROR("batch 2 has a non-finite gradient even at scale 1", trainer.fit(batches));
  trainer.fit(batches);
  EXPECT_EQ(weight(), -3);
  EXPECT_FALSE(torch::autograd::AnomalyMode::is_enabled());
}

TEST_P(Training, AnEpochWithNoAppliedStepIsNotAveraged) {
  int epoch = 0;
  const Batches source([&](const Batches::Visitor& visit) { visit(batch(epoch++ == 1 ? NAN : 2)); });
  Trainer trainer = trainer_with({.swa = SwaOptions{}});
  trainer.fit(source, {.epochs = 3});
  EXPECT_EQ(trainer.average().count(), 2);
  EXPECT_EQ(weight(), -3);
}

TEST_P(Training, ValidationChangesNothing) {
  Trainer trainer = trainer_with({});
  EXPECT_EQ(trainer.validate(std::vector{batch(1, 1, 5), Batch{}, batch(1, 3, 1)}).metrics.at("loss"), 2);
  EXPECT_EQ(passes(), 0);
  EXPECT_TRUE(model.is_training());
}

TEST_P(Training, AccumulatesBf16GradientsInFp32) {
  model.weight.set_data(model.weight.to(at::kBFloat16));
  std::vector batches(511, batch(1));
  batches.push_back(batch(2));
  trainer_with({.accumulate = 512}).fit(batches);
  EXPECT_EQ(optimizer.master_weights()["weight"].item<double>(), -513.0 / 512);
}

TEST_P(Training, FitsFromADataLoaderWithAStockOptimizer) {
  struct Line : torch::data::Dataset<Line> {
    torch::data::Example<> get(size_t index) override {
      const at::Tensor x = torch::full({1}, (static_cast<double>(index) / 16) - 1);
      return {x, (3 * x) + 1};
    }
    std::optional<size_t> size() const override { return 32; }
  };
  const auto loader = torch::data::make_data_loader(Line().map(torch::data::transforms::Stack<>()), 4);
  nn::Linear line(1, 1);
  line->to(device());
  torch::optim::SGD stock(line->parameters(), 0.3);
  const auto loss = [&](const Batch& rows) {
    return torch::mse_loss(line(rows[0].to(device())), rows[1].to(device()));
  };
  Trainer(*line, stock, loss, {.precision = at::kHalf, .accumulate = 2, .swa = {{.start_epoch = 18}}})
      .fit(Batches::from(*loader), {.epochs = 20});
  EXPECT_NEAR(line->weight.item<double>(), 3, 0.01);
  EXPECT_NEAR(line->bias.item<double>(), 1, 0.01);
}

TEST_P(Training, ANanOrAnOverflowNeverReachesBatchNormsStatistics) {
  nn::Sequential net(nn::Linear(1, 2), nn::BatchNorm1d(2));
  net->to(device());
  SGD adapter(net->named_parameters());
  Trainer trainer(*net, adapter, [&](const Batch& rows) { return net->forward(rows[0]).square().mean(); },
                  {.precision = at::kHalf});
  const NamedTensors before = state_of(*net);
  for (const float bad : {NAN, 1e5F}) trainer.train_batch({torch::tensor({{1.0F}, {bad}}).to(device())});
  EXPECT_TENSORS(state_of(*net), before);
}

TEST_P(Training, AFiniteLossThatOverflowsBatchNormsStatisticsIsLeftOut) {
  for (const auto& [type, large] : {std::pair(at::kHalf, 2000.0F), std::pair(at::kFloat, 1e20F)}) {
    nn::BatchNorm1d norm(nn::BatchNorm1dOptions(1).affine(false));
    for (const at::Tensor& statistic : {norm->running_mean, norm->running_var}) statistic.set_data(statistic.to(type));
    norm->to(device());
    model.to(device());
    const auto loss = [&](const Batch& rows) {
      norm(rows[0].to(device(), norm->running_var.scalar_type()));
      return model(batch(1));
    };
    Trainer trainer(*norm, optimizer, loss, {.on_bad_batch = BadBatchPolicy::kSilent, .max_non_finite_losses = 2});
    const Batch wide = {torch::tensor({{large}, {-large}})};
    const NamedTensors before = state_of(*norm);
    EXPECT_EQ(trainer.train_batch(wide).status, BatchStatus::kNonFiniteStatistics);
    EXPECT_ERROR("2 losses or BatchNorm statistics in a row", trainer.train_batch(wide));
    EXPECT_TENSORS(state_of(*norm), before);

    // What was already infinite is no fault of the batch.
    norm->running_var.fill_(INFINITY);
    EXPECT_EQ(trainer.train_batch(wide).status, BatchStatus::kUsed);
  }
}

TEST_P(Training, ARetriedWindowEqualsOneThatNeverOverflowed) {
  const auto trained_from = [&](double scale) {
    torch::manual_seed(2);
    nn::Sequential net(nn::Linear(2, 4), nn::BatchNorm1d(4), nn::Dropout(0.3), nn::Linear(4, 1));
    net->to(device());
    SGD adapter(net->named_parameters(), {.lr = 0.1});
    Trainer trainer(
        *net, adapter, [&](const Batch& rows) { return net->forward(rows[0].mul_(2)).square().mean(); },
        {.precision = at::kHalf, .accumulate = 2, .scaler = {{.init_scale = scale}}, .retry_overflow = true});
    trainer.train_batch({torch::randn({4, 2}, device())});
    EXPECT_TRUE(trainer.train_batch({torch::randn({4, 2}, device())}).step->applied());
    NamedTensors state = state_of(*net);
    state.insert("scale", torch::tensor(trainer.scaler().get_scale()));
    state.insert("next random number", torch::rand({}, device()));
    return state;
  };
  const NamedTensors retried = trained_from(0x1p24);
  EXPECT_LT(retried["scale"].item<double>(), 0x1p20);
  EXPECT_TENSORS(retried, trained_from(retried["scale"].item<double>()));
}

TEST_P(Training, GoesOnAfterAStockOptimizerHasThrown) {
  struct Failing : torch::optim::SGD {
    using SGD::SGD;
    at::Tensor step(LossClosure closure) override {
      TORCH_CHECK(!std::exchange(fails, false), "out of memory");
      return SGD::step(closure);
    }
    bool fails = true;
  };
  model.to(device());
  Failing stock(model.parameters(), 1);
  Trainer trainer(model, stock, std::ref(model), {.precision = at::kHalf, .retry_overflow = true});
  EXPECT_ERROR("out of memory", trainer.train_batch(batch(1e34)));
  EXPECT_EQ(passes(), 0);
  trainer.train_batch(batch(2));
  EXPECT_EQ(weight(), -2);
}

TEST_P(Training, SchedulesByEpoch) {
  torch::optim::StepLR halving(optimizer, 1, 0.5);
  halving.step();
  const double rate = optimizer.param_groups()[0].options().get_lr();
  trainer_with({.scheduler = &halving, .schedule_by = ScheduleBy::kEpoch})
      .fit(std::vector{batch(1), batch(1)}, {.epochs = 2});
  EXPECT_EQ(weight(), -3 * rate);
}

TEST_P(Training, LogsJsonLines) {
  const Scratch scratch;
  trainer_with({.accumulate = 2, .log = scratch / "log"})
      .fit(std::vector{batch(3, 2, 0.5), batch(1, 1, NAN), batch(INFINITY)});
  std::vector<Json> lines;
  std::ifstream log(scratch / "log");
  for (std::string line; std::getline(log, line);) lines.push_back(Json::parse(line));
  ASSERT_EQ(lines.size(), 6);
  EXPECT_EQ(lines[1].dump(), R"({"event":"batch","index":1,"status":"non_finite_loss","loss":"nan","count":1})");
  EXPECT_EQ(lines[2]["grad_norm"], 3);
  EXPECT_EQ(lines[4]["first_non_finite"], "weight");
  EXPECT_EQ(lines[5]["steps_skipped"], 1);
  EXPECT_ERROR("log must be a file that can be written", trainer_with({.log = scratch / "no/folder"}));
}

TEST_P(Training, NamesBadOptions) {
  EXPECT_ERROR("accumulate must be at least 1, but is 0", trainer_with({.accumulate = 0}));
  EXPECT_ERROR("precision must be Half, BFloat16 or Float, but is Int", trainer_with({.precision = at::kInt}));
  EXPECT_ERROR("swa.start_epoch must be below epochs (1), but is 3",
               trainer_with({.swa = {{.start_epoch = 3}}}).fit(std::vector<Batch>{batch(1)}));
  EXPECT_ERROR("no batches", trainer_with({}).fit(std::vector<Batch>{}));
}

}  // namespace
}  // namespace ampguard::testing
