// A load or a step happens whole or leaves no trace, and a checkpoint holds all that shapes the run.
#include <torch/torch.h>

#include "ampguard/testing/assertions.h"
#include "ampguard/testing/on_backend.h"
#include "ampguard/testing/scratch.h"
#include "ampguard/testing/slope.h"

namespace ampguard::testing {
namespace {

class Wholeness : public LibraryTest {
 protected:
  Slope model{device()};
  Scratch scratch;
  std::filesystem::path file = scratch / "run";
  Batch one = Slope::batches(1)[0];
};
AMPGUARD_RUN_ON_EACH_BACKEND(Wholeness);

TEST_P(Wholeness, SparseAndExpandedTensorsComeBackAsTheyWere) {
  const at::Tensor dense = torch::eye(400);
  const Tensors originals = {dense.to_sparse(), dense.narrow(1, 0, 2).to_sparse(1), dense.to_sparse_csr(),
                             dense.to_sparse_bsc({2, 2})};
  for (size_t index = 0; index < originals.size(); ++index)
    model.register_buffer(std::to_string(index), originals[index].clone());
  const at::Tensor gain =
      model.register_parameter("gain", torch::ones({1}, device()).expand({3}), /*requires_grad=*/false);
  Trainer trainer(model, model.optimizer, model.loss_function(), {.accumulate = 2});
  trainer.train_batch(one);
  trainer.save(file);
  EXPECT_LT(std::filesystem::file_size(file), dense.nbytes());
  for (const at::Tensor& buffer : model.buffers()) buffer.zero_();
  trainer.load(file);
  for (size_t index = 0; const at::Tensor& buffer : model.buffers()) {
    const at::Tensor& original = originals[index++];
    EXPECT_EQ(buffer.layout(), original.layout());
    EXPECT_TENSORS(buffer.values(), original.values());
    EXPECT_TENSORS(buffer.to_dense(), original.to_dense());
  }
  EXPECT_TENSORS(gain, torch::ones({3}));
}

TEST_P(Wholeness, ATiedWeightKeepsItsStockState) {
  const at::Tensor plain = torch::zeros({1}, at::kDouble).requires_grad_();
  torch::optim::Adam reference(Tensors{plain}, 0.25);
  model.register_parameter("tied", model.weight);
  torch::optim::Adam optimizer(model.parameters(), 0.25);
  Trainer trainer(model, optimizer, model.loss_function());
  for (const double gradient : {2.0, -1.0, 3.0}) {
    plain.mutable_grad() = torch::full_like(plain, gradient);
    reference.step();
    trainer.train_batch({torch::full({1}, gradient)});
    trainer.save(file);
    trainer.load(file);
  }
  EXPECT_TENSORS(model.weight, plain, {.absolute = 1e-6});
}

TEST_P(Wholeness, HalfAStockStepStopsTheTrainerUntilALoad) {
  struct FailsLate : torch::optim::SGD {
    using SGD::SGD;
    at::Tensor step(LossClosure closure) override {
      at::Tensor loss = SGD::step(closure);
      TORCH_CHECK(!std::exchange(fails, false), "out of memory");
      return loss;
    }
    bool fails = true;
  };
  FailsLate optimizer(model.parameters(), 1);
  Trainer trainer(model, optimizer, model.loss_function());
  trainer.save(file);
  EXPECT_ERROR("out of memory", trainer.train_batch(one));
  EXPECT_ERROR("goes no further until it has loaded", trainer.train_batch(one));
  EXPECT_ERROR("save() after the optimizer's step() failed halfway", trainer.save(file));
  trainer.load(file);
  trainer.train_batch(one);
  EXPECT_EQ(model.value(), -1);
}

TEST_P(Wholeness, WhatTheRunFrozeIsLoadedAndWhatTheProgramFrozeIsLeft) {
  const auto dropout = model.register_module("dropout", torch::nn::Dropout());
  const at::Tensor extra = model.register_parameter("extra", torch::zeros({1}, device()));
  model.weight.set_requires_grad(false);
  Trainer first(model, model.optimizer, [&](const Batch& /*batch*/) { return extra.sum(); });
  first.train_batch(one);
  model.weight.set_requires_grad(true);
  dropout->eval();
  first.save(file);

  model.train();
  for (const at::Tensor& parameter : model.parameters()) parameter.set_requires_grad(false);
  Trainer(model, model.optimizer, model.loss_function()).load(file);
  EXPECT_TRUE(model.weight.requires_grad());
  EXPECT_FALSE(extra.requires_grad() || dropout->is_training());
}

TEST_P(Wholeness, AnEpochIsFinishedInTheBatchesThatItBeganWith) {
  const auto sampled = [](int64_t size) {
    return Sampler(8, {.batch_size = size}).batches([](const at::Tensor& rows) {
      return Batch{torch::ones(rows.sizes())};
    });
  };
  for (const auto& [first, other] : {std::pair(sampled(2), sampled(4)), {Slope::batches(4, 2), Slope::batches(2, 4)}}) {
    bool interrupts = true;
    const auto on_step = [&](const StepResult& /*step*/) {
      TORCH_CHECK(!std::exchange(interrupts, false), "interrupted");
    };
    Trainer trainer(model, model.optimizer, model.loss_function(), {.callbacks = {.on_step = on_step}});
    EXPECT_ERROR("interrupted", trainer.fit(first));
    trainer.save(file);
    trainer.load(file);
    EXPECT_ERROR("Finish the epoch", trainer.fit(other));
    trainer.fit(first);
    trainer.fit(other, {.epochs = 2});
    EXPECT_EQ(trainer.applied_steps(), 4 + 2);
  }
}

TEST_P(Wholeness, ASaveAfterALoadHoldsTheGeneratorAsItIs) {
  Trainer trainer(model, model.optimizer, model.loss_function());
  trainer.save(file);
  trainer.load(file);
  torch::rand({}, device());
  trainer.save(file);
  const at::Tensor next = torch::rand({}, device());
  trainer.load(file);
  EXPECT_TENSORS(torch::rand({}, device()), next);
}

TEST_P(Wholeness, ACacheThatHasGrownStaysGrown) {
  const at::Tensor positions = model.register_buffer("positions", torch::arange(1.0, device()));
  int64_t cached = 1;
  const auto loss = [&](const Batch& batch) {
    if (batch[0].size(0) > cached) positions.set_data(torch::arange(cached = batch[0].size(0), positions.options()));
    return model.loss(batch) + positions[batch[0].size(0) - 1];
  };
  Trainer trainer(model, model.optimizer, loss, {.on_bad_batch = BadBatchPolicy::kSilent});
  trainer.train_batch({torch::full({3}, NAN)});
  for (const int64_t length : {3, 5, 5})
    EXPECT_EQ(trainer.validate(Slope::batches(1, length)).metrics.at("loss"), length - 1);
}

TEST_P(Wholeness, AGroupThatJoinsDuringAveragingCountsForAllEpochs) {
  Slope head(device());
  const auto unfreeze = [&](const EpochResult& result) {
    if (result.epoch == 1) model.optimizer.add_group(head.named_parameters(), {}, "head.");
  };
  const auto loss = [&](const Batch& batch) { return model.loss(batch) + head.loss(batch); };
  Trainer(model, model.optimizer, loss, {.swa = SwaOptions{}, .callbacks = {.on_epoch = unfreeze}})
      .fit(Slope::batches(1), {.epochs = 4});
  EXPECT_FLOAT_EQ(model.value(), -(1 + 2 + 3 + 4) / 4.0);
  EXPECT_FLOAT_EQ(head.value(), -(0 + 0 + 1 + 2) / 4.0);
}

}  // namespace
}  // namespace ampguard::testing
