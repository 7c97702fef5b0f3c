// Tests runs that go on from a checkpoint after the model's parameters and buffers have changed places.
#include <torch/torch.h>

#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::testing {
namespace {

enum class Kind { kNamed, kUnnamed, kStock, kDerived };
constexpr std::array kKnownKinds = {Kind::kNamed, Kind::kUnnamed, Kind::kStock};

struct DerivedSGD : torch::optim::SGD {
  using torch::optim::SGD::SGD;
};

// Each letter of `order` names a parameter and a buffer. `c` has another shape than the others, and `t` is tied to `a`.
struct Letters : torch::nn::Module {
  Letters(at::Device device, const std::string& order, Kind kind, const std::string& trained = "abct") {
    for (const char letter : {'a', 'b', 'c'})
      weights[letter] = torch::zeros({letter == 'c' ? 2 : 1}, at::device(device).dtype(at::kBFloat16));
    weights['t'] = weights['a'];
    NamedTensors listed;
    for (const char letter : order) {
      const std::string name(1, letter);
      register_parameter(name, weights[letter]);
      register_buffer(name + "_mark", torch::full({1}, static_cast<double>(letter), device));
      if (trained.find(letter) != std::string::npos) listed.insert(name, weights[letter]);
    }
    const SGDOptions ours{.lr = 0.01, .momentum = 0.5};
    const auto stock = torch::optim::SGDOptions(0.01).momentum(0.5);
    if (kind == Kind::kNamed) optimizer = std::make_unique<SGD>(listed, ours);
    if (kind == Kind::kUnnamed) optimizer = std::make_unique<SGD>(listed.values(), ours);
    if (kind == Kind::kStock) optimizer = std::make_unique<torch::optim::SGD>(listed.values(), stock);
    if (kind == Kind::kDerived) optimizer = std::make_unique<DerivedSGD>(listed.values(), stock);
  }
  at::Tensor loss() { return (weights['a'] + (weights['b'] * 8) + (weights['c'] * 32)).to(at::kFloat).sum(); }
  Checkpoint checkpoint() { return Checkpoint().add("model", *this).add("optimizer", *optimizer); }
  void step() {
    GradScaler scaler(weights['a'].device(), {.init_scale = 1});
    scaler.scale(loss()).backward();
    scaler.step(*optimizer);
    optimizer->zero_grad();
  }
  // The cast gives the weights their masters' bits.
  at::Tensor precise_weights() {
    cast_weights(*this, at::kFloat);
    return torch::cat({weights['a'], weights['b'], weights['c']}).detach();
  }

  std::map<char, at::Tensor> weights;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
};

class ReorderedModel : public LibraryTest {
 protected:
  Scratch scratch;
  std::filesystem::path file = scratch / "run";
};
AMPGUARD_RUN_ON_EACH_BACKEND(ReorderedModel);

TEST_P(ReorderedModel, MomentsMastersAndWaitingGradientsStayWithTheirParameters) {
  for (const Kind kind : kKnownKinds) {
    for (const std::string order : {"batc", "cbat", "tbca"}) {
      // A named optimizer knows a tied parameter by its first name.
      if (kind == Kind::kNamed && order.starts_with('t')) continue;
      SCOPED_TRACE(c10::str(order, " ", static_cast<int>(kind)));
      Letters before(device(), "abtc", kind);
      before.step();
      before.loss().backward();
      before.checkpoint().save(file);
      Letters after(device(), order, kind);
      after.checkpoint().load(file);
      after.step();
      // The first step is one gradient long, and the second is two and a half.
      EXPECT_TENSORS(after.precise_weights(), torch::tensor({2.0, 16.0, 32.0, 32.0}) * -0.035, {.relative = 1e-6});
    }
  }
}

// The run is saved inside a window, after an epoch that has begun its average.
void expect_the_unbroken_run(at::Device device, Kind kind, TrainerOptions options, const std::filesystem::path& file) {
  options.precision = at::kFloat;
  options.accumulate = 2;
  options.swa = {.start_epoch = 0};
  const std::vector<Batch> data(4, Batch{torch::ones({1})});
  std::vector<NamedTensors> ends;
  for (const std::string order : {"abtc", "bcat"}) {
    Letters model(device, order, kind);
    Trainer trainer(model, *model.optimizer, [&](const Batch& /*batch*/) { return model.loss(); }, options);
    if (ends.empty()) {
      trainer.fit(data, {.epochs = 1});
      trainer.train_batch(data[0]);
      trainer.save(file);
    } else {
      trainer.load(file);
    }
    trainer.train_batch(data[0]);
    trainer.fit(data, {.epochs = 2});
    NamedTensors& end = ends.emplace_back();
    for (const Weights which : {Weights::kLive, Weights::kSwa}) {
      const NamedTensors found = trainer.weights(which);
      for (const char* name : {"a", "b", "c"}) end.insert(c10::str(name, static_cast<int>(which)), found[name]);
    }
  }
  EXPECT_TENSORS(ends[1], ends[0]) << static_cast<int>(kind);
}

TEST_P(ReorderedModel, ATrainerGoesOnWithItsOpenWindowAndItsAverage) {
  for (const Kind kind : kKnownKinds) expect_the_unbroken_run(device(), kind, {}, file);
}

TEST_P(ReorderedModel, RanksGoOnToo) {
  on_ranks(2, device(), [&](const SharedRanks& ranks) {
    expect_the_unbroken_run(ranks->device(), Kind::kStock, {.ranks = ranks}, file);
    expect_the_unbroken_run(ranks->device(), Kind::kUnnamed, {.ranks = ranks, .sharded = true}, file);
  });
}

TEST_P(ReorderedModel, ASkippedWindowGivesEachBufferItsOwnValueBack) {
  for (const std::string order : {"abtc", "bcat"}) {
    Letters model(device(), order, Kind::kNamed);
    const auto loss = [&](const Batch& batch) {
      for (const at::Tensor& buffer : model.buffers()) buffer.add_(1);
      if (batch.empty()) return model.loss();
      return model.loss() + (model.weights['a'] * 0).sqrt().sum();  // The loss is finite, and its gradient is not.
    };
    Trainer trainer(model, *model.optimizer, loss, {.precision = at::kFloat, .accumulate = 2});
    if (order == "abtc") {
      trainer.train_batch({});
      trainer.save(file);
      continue;
    }
    trainer.load(file);
    trainer.train_batch({torch::ones({1})});
    for (const auto& item : model.named_buffers()) EXPECT_EQ(item->item<double>(), item.key().front());
  }
}

TEST_P(ReorderedModel, AnOptimizerOfAnUnknownClassNeedsTheSavedOrder) {
  Letters before(device(), "abtc", Kind::kDerived);
  before.step();
  before.checkpoint().save(file);
  Letters after(device(), "batc", Kind::kDerived);
  EXPECT_ERROR("its parameter 0 was 'model/a'", after.checkpoint().load(file));
  EXPECT_EQ(after.weights['a'].item<double>(), 0);
  after.optimizer->param_groups()[0].params() = {after.weights['a'], after.weights['b'], after.weights['t'],
                                                 after.weights['c']};
  after.checkpoint().load(file);
  after.step();
  EXPECT_TENSORS(after.precise_weights(), torch::tensor({2.0, 16.0, 32.0, 32.0}) * -0.025, {.relative = 1e-6});
}

TEST_P(ReorderedModel, TheStateOfAnotherParameterIsRefused) {
  for (const Kind kind : {Kind::kUnnamed, Kind::kStock}) {
    Letters before(device(), "abc", kind, "a");
    before.step();
    before.checkpoint().save(file);
    EXPECT_ERROR("was saved for 'model/a', and here it has 'model/b' instead",
                 Letters(device(), "abc", kind, "b").checkpoint().load(file));
  }
}

}  // namespace
}  // namespace ampguard::testing
