// After a device-side assert every call into CUDA throws, also those that would roll a batch back.
#include <torch/torch.h>

#include "ampguard/testing/rank_training.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;

class DeviceFailure : public CudaTest {
 protected:
  // In a process of its own, as a GPU is of no use to that process afterwards.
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
  expect_the_cause(fit, /*good_passes=*/1);                         // in backward's recomputation
  expect_the_cause(fit, /*good_passes=*/2, {.swa = SwaOptions{}});  // in BatchNorm's refresh
  expect_the_cause([](nn::Module& /*model*/, Trainer& trainer, const Batches& data) { trainer.validate(data); });
  expect_the_cause([](nn::Module& /*model*/, Trainer& trainer, const Batches& /*data*/) {
    trainer.diagnoser().explain({torch::randn({3, 2})});
  });
}

}  // namespace
}  // namespace ampguard::testing
