#include <torch/torch.h>

#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;
using ::testing::ElementsAre;

class WeightsInAndOut : public LibraryTest {
 protected:
  static nn::Sequential built() {
    nn::Sequential model(nn::Linear(2, 2), nn::BatchNorm1d(2), nn::Linear(2, 1));
    model->to(device());
    model->forward(torch::randn({4, 2}, device()));
    return model;
  }
  Scratch scratch;
};
AMPGUARD_RUN_ON_EACH_BACKEND(WeightsInAndOut);

TEST_P(WeightsInAndOut, CoverBuffersAndSayWhatWasLeft) {
  const nn::Sequential source = built();
  export_weights(source, scratch / "all");
  EXPECT_EQ(read_safetensors_metadata(scratch / "all"), (Metadata{{"format", "pt"}}));
  const nn::Sequential target = built();
  load_weights(*target, read_safetensors(scratch / "all"));
  EXPECT_TENSORS(state_of(*target), state_of(*source));

  export_weights(
      source, scratch / "some",
      {.dtype = at::kBFloat16, .rename = [](const std::string& name) { return "net." + name; }, .skip = {"2"}});
  const NamedTensors some = read_safetensors(scratch / "some");
  EXPECT_EQ(some["net.1.num_batches_tracked"].scalar_type(), at::kLong);
  const auto unprefixed = [](const std::string& name) { return name == "net.0.bias" ? name : name.substr(4); };
  const LoadedWeights loaded =
      load_weights(target, some, {.strict = false, .rename = unprefixed, .skip = {"2.bias", "1.running"}});
  EXPECT_THAT(loaded.missing, ElementsAre("0.bias", "2.weight"));
  EXPECT_THAT(loaded.unexpected, ElementsAre("net.0.bias"));
  EXPECT_EQ(c10::str(loaded), "2 missing (0.bias, 2.weight), 1 left over (net.0.bias)");
  EXPECT_TENSORS(target->named_buffers()["1.running_var"], source->named_buffers()["1.running_var"].to(at::kBFloat16));

  EXPECT_ERROR("nothing would be loaded", load_weights(target, some, {.strict = false}));
}

TEST_P(WeightsInAndOut, AnExportNeitherSaturatesNorRenames) {
  const nn::Sequential model = built();
  model->parameters()[0].data().fill_(460);
  export_weights(model, scratch / "out", {.dtype = at::kFloat8_e4m3fn});
  EXPECT_TENSORS(read_safetensors(scratch / "out")["0.weight"].to(at::kFloat), torch::full({2, 2}, 448));
  model->parameters()[0].data().fill_(-1e6);
  for (const at::ScalarType type : {at::kFloat8_e4m3fn, at::kFloat8_e5m2, at::kFloat8_e4m3fnuz, at::kFloat8_e5m2fnuz})
    EXPECT_ERROR("do not fit", export_weights(model, scratch / "out", {.dtype = type}));
  EXPECT_ERROR("is not UTF-8", export_weights(model, scratch / "out",
                                              {.rename = [](const std::string& name) { return "\xE9." + name; }}));
}

TEST_P(WeightsInAndOut, ALoadThatFailsChangesNothing) {
  const nn::Sequential model = built();
  cast_weights(*model.ptr(), at::kHalf);
  const NamedTensors before = state_of(*model);
  const auto load_with = [&](const std::string& name, const at::Tensor& values) {
    NamedTensors weights = state_of(*built());
    weights.contains(name) ? weights[name] = values : weights.insert(name, values);
    load_weights(model, weights);
  };
  EXPECT_ERROR("1 left over (other)", load_with("other", torch::ones({1})));
  EXPECT_ERROR("'2.bias' is [1] in the model, but [2]", load_with("2.bias", torch::ones({2})));
  EXPECT_ERROR("'2.bias' has values that do not fit Half", load_with("2.bias", torch::full({1}, 1e5)));
  EXPECT_ERROR("cannot become Half", load_with("2.bias", torch::ones({1}, at::kComplexFloat)));
  EXPECT_ERROR("do not fit Long", load_with("1.num_batches_tracked", torch::tensor(0.5)));
  EXPECT_ERROR("are both renamed to",
               load_weights(model, before, {.rename = [](const std::string& /*name*/) { return "x"; }}));
  EXPECT_ERROR("the model has no 'x'", export_weights(model, scratch / "out", {.weights = {{"x", torch::ones({1})}}}));
  EXPECT_TENSORS(state_of(*model), before);
}

TEST_P(WeightsInAndOut, ATiedWeightNeedsOneNameAndIsExportedUnderAll) {
  nn::Module model;
  const at::Tensor tied = model.register_parameter("embedding", torch::zeros({2}, device()));
  model.register_parameter("head", tied);
  const at::Tensor other = model.register_parameter("other", torch::zeros({2}, device()));
  load_weights(model, {{"head", torch::ones({2}, at::kFloat8_e4m3fn)}, {"other", torch::full({2}, 2)}});
  load_weights(model, {{"head", other}, {"other", tied}});
  export_weights(model, scratch / "out");
  EXPECT_TENSORS(
      read_safetensors(scratch / "out"),
      (NamedTensors{{"embedding", torch::full({2}, 2)}, {"head", torch::full({2}, 2)}, {"other", torch::ones({2})}}));
  EXPECT_ERROR("are one tensor in the model",
               load_weights(model, {{"head", tied}, {"embedding", other}}, {.strict = false}));
}

// In bf16, 1 + 2^-10 and 1 - 2^-10 both round to 1, so only the master can tell them apart.
TEST_P(WeightsInAndOut, ALoadRefreshesTheMasters) {
  for (const bool stock : {false, true}) {
    nn::Module model;
    const at::Tensor weight =
        model.register_parameter("weight", torch::ones({1}, torch::dtype(at::kBFloat16).device(device())));
    SGD ours(model.parameters(), {.lr = 1});
    torch::optim::SGD theirs(model.parameters(), 1);
    Trainer trainer(model, stock ? static_cast<torch::optim::Optimizer&>(theirs) : ours,
                    [&](const Batch& batch) { return (weight * batch[0].to(weight.options())).sum(); });
    trainer.train_batch({torch::full({1}, 0x1p-10)});
    load_weights(model, {{"weight", torch::full({1}, 1 + 0x1p-10)}});
    trainer.train_batch({torch::ones({1})});
    EXPECT_EQ(weight.item<double>(), 0x1p-10) << stock;
  }
}

TEST_P(WeightsInAndOut, AnAverageIsExportedOrSwappedInAndLeavesNoTrace) {
  nn::Sequential model = built();
  cast_weights(*model, at::kBFloat16);
  AdamW optimizer(model->parameters(), {.lr = 0.1});
  optimizer.enable_ema(0.5);
  Trainer trainer(model, optimizer, [&](const Batch& batch) { return model->forward(batch[0]).square().mean(); },
                  {.precision = at::kBFloat16});
  trainer.fit(std::vector<Batch>(3, {torch::randn({4, 2}, device())}));
  const NamedTensors live = state_of(*model);
  const NamedTensors masters = optimizer.master_weights();
  const at::Tensor average = optimizer.ema_weights().values().front();

  export_weights(model, scratch / "ema", {.weights = trainer.weights(Weights::kEma), .dtype = at::kFloat});
  EXPECT_TENSORS(read_safetensors(scratch / "ema")["0.weight"], average);
  EXPECT_TENSORS(optimizer.master_weights(model)["0.weight"], masters.values().front());
  {
    const SwappedWeights averaged(model, optimizer.ema_weights(model));
    EXPECT_TENSORS(model->parameters()[0], average.to(at::kBFloat16));
    EXPECT_ERROR("save() while a SwappedWeights", trainer.save(scratch / "run"));
    EXPECT_ERROR("save() while a SwappedWeights", Checkpoint().add("model", model).save(scratch / "run"));
    EXPECT_ERROR("train_batch() while a SwappedWeights", trainer.train_batch({}));
  }
  EXPECT_TENSORS(state_of(*model), live);
  EXPECT_TENSORS(optimizer.master_weights(), masters);
}

TEST_P(WeightsInAndOut, WorkOnShardedAndWrappedModels) {
  on_ranks(2, device(), [&](const SharedRanks& ranks) {
    const at::Tensor rows = Tagger::rows(8);
    const auto course = [&](const SharedRanks& team, Split split) {
      Tagger model(ranks->device());
      SGD optimizer(model.named_parameters(), {.lr = 0.5});
      optimizer.enable_ema(0.5);
      Trainer trainer(model, optimizer, model.loss_function(), with_ranks({}, team, split, model.wrappable()));
      load_weights(model, state_of(Tagger(at::kCPU, 9)));
      const Batches batches = sampled(rows, 4, team);
      trainer.fit(batches, {.validation = batches, .validate_every = 1, .validate_with = {.weights = Weights::kEma}});
      const std::filesystem::path path = scratch / std::to_string(ranks->rank());
      export_weights(model, path);
      NamedTensors all = read_safetensors(path);
      all.insert("best", torch::tensor(trainer.best()->metrics.at("loss")));
      return all;
    };
    const NamedTensors alone = course(nullptr, Split::kNothing);
    for (const Split split : kAllSplits) EXPECT_TENSORS(course(ranks, split), alone, {.absolute = 1e-5});
  });
}

}  // namespace
}  // namespace ampguard::testing
