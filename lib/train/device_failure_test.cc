// After a device-side assert every call into CUDA throws, also those that would roll a batch back.
#include <torch/torch.h>

#include "ampguard/testing/device_cost.h"
#include "ampguard/testing/rank_training.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;

class DeviceFailure : public CudaTest {
 protected:
  // The test runs in a process of its own, because a GPU is of no use to that process afterwards.
  static void expect_the_cause(const std::function<void(nn::Module&, Trainer&, const Batches&)>& call,
                               int good_passes = 0, const TrainerOptions& options = {}) {
    const Job job = launch_ranks(1, [&] {
      nn::Sequential model(nn::Linear(2, 2), nn::BatchNorm1d(2));
      model->to(device());
      SGD optimizer(model->named_parameters());
      const auto forward = [&](const Tensors& in) {
        const at::Tensor output = model->forward(in[0]);
        at::_assert_async(torch::full({}, good_passes-- > 0, device()));
        return Tensors{output + output.sum().item<float>()};
      };
      const auto loss = [&](const Batch& batch) {
        return recompute(*model, forward, {batch[0].to(device())})[0].sum();
      };
      Trainer trainer(*model, optimizer, loss, options);
      EXPECT_ERROR("device-side assert", call(*model, trainer, std::vector<Batch>(1, {torch::randn({3, 2})})));
    });
    EXPECT_TRUE(job.succeeded) << job.all_logs();
  }
};
AMPGUARD_RUN_ON_EACH_BACKEND(DeviceFailure);

TEST_P(DeviceFailure, ReachesTheCallerFromEveryPass) {
  const auto fit = [](nn::Module& /*model*/, Trainer& trainer, const Batches& data) { trainer.fit(data); };
  expect_the_cause(fit);
  expect_the_cause(fit, /*good_passes=*/1);                         // This fails in backward's recomputation.
  expect_the_cause(fit, /*good_passes=*/2, {.swa = SwaOptions{}});  // This fails in BatchNorm's refresh.
  expect_the_cause([](nn::Module& /*model*/, Trainer& trainer, const Batches& data) { trainer.validate(data); });
  expect_the_cause([](nn::Module& /*model*/, Trainer& trainer, const Batches& /*data*/) {
    trainer.diagnoser().explain({torch::randn({3, 2})});
  });
}

// A bad label is a device-side assert that nothing waits for, so it surfaces at any later call, or in a destructor.
void train_on_a_bad_label(at::Device device, bool stock, const TrainerOptions& options) {
  nn::Linear model(2, 3);
  model->to(device);
  const auto optimizer = optimizer_for(*model, stock);
  const auto loss = [&](const Batch& batch) {
    at::_assert_async(batch[1].lt(3).all());
    return torch::cross_entropy_loss(model(batch[0]), batch[1].clamp_max(2));
  };
  Trainer trainer(model, *optimizer, loss, options);
  const auto batch_with = [&](int64_t label) {
    return Batch{torch::ones({2, 2}, device), torch::full({2}, label, at::device(device).dtype(at::kLong))};
  };
  trainer.train_batch(batch_with(2));
  EXPECT_ERROR("device-side assert", trainer.train_batch(batch_with(3)));
}

TEST_P(DeviceFailure, ThatNothingWaitsForReachesTheCallerOfATrainer) {
  for (const bool stock : {false, true}) {
    for (const int64_t accumulate : {1, 3}) {
      const Job job = launch_ranks(1, [&] { train_on_a_bad_label(device(), stock, {.accumulate = accumulate}); });
      EXPECT_TRUE(job.succeeded) << job.all_logs();
    }
  }
}

TEST_P(DeviceFailure, ThatNothingWaitsForReachesTheCallerOfAPlainLoop) {
  const Job job = launch_ranks(1, [&] {
    const at::Tensor weight = torch::ones({2}, at::device(device()).requires_grad(true));
    SGD optimizer({{"weight", weight}});
    GradScaler scaler(device());
    const auto step = [&] {
      at::_assert_async(torch::zeros({}, device()));
      scaler.scale(weight.sum()).backward();
      return scaler.step(optimizer).applied();
    };
    EXPECT_ERROR("device-side assert", step());
  });
  EXPECT_TRUE(job.succeeded) << job.all_logs();
}

TEST_P(DeviceFailure, ABadLabelIsAnException) {
  const Job job = launch_ranks(1, [&] {
    nn::Linear model(2, 3);
    model->to(device());
    SGD optimizer(model->named_parameters());
    Trainer trainer(model, optimizer,
                    [&](const Batch& batch) { return torch::cross_entropy_loss(model(batch[0]), batch[1]); });
    const Batch batch = {torch::ones({1, 2}, device()), torch::full({1}, 3, at::device(device()).dtype(at::kLong))};
    EXPECT_THROW(trainer.train_batch(batch), std::exception);
  });
  EXPECT_TRUE(job.succeeded) << job.all_logs();
}

// Such a rank can no longer take part in a collective, so it may have to end the job for all.
TEST_P(DeviceFailure, IsNamedWhenItEndsSeveralRanks) {
  const Job job = launch_ranks(2, [&] {
    const std::shared_ptr<Ranks> ranks = join_ranks({.device = at::kCUDA, .timeout = kRankTimeout});
    train_on_a_bad_label(ranks->device(), /*stock=*/false, {.ranks = ranks});
  });
  EXPECT_FALSE(job.had_to_be_killed);
  EXPECT_THAT(job.all_logs(), ::testing::Not(::testing::HasSubstr("terminate called")));
  if (!job.succeeded) {
    EXPECT_THAT(job.all_logs(), ::testing::ContainsRegex("is ending the job: .*device-side assert"));
  }
}

}  // namespace
}  // namespace ampguard::testing
