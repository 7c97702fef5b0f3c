#include <torch/script.h>
#include <torch/torch.h>

#include "ampguard/testing/rank_training.h"
#include "ampguard/testing/scratch.h"

namespace ampguard::testing {
namespace {

namespace nn = torch::nn;
using ::testing::ElementsAre;
using Names = std::vector<std::string>;

NamedTensors with_axes(const std::vector<std::pair<std::string, size_t>>& axes) {
  NamedTensors named;
  for (const auto& [name, count] : axes)
    named.insert(name, torch::ones(std::vector<int64_t>(count, 2), torch::requires_grad()));
  return named;
}

std::vector<Names> names_of(const ParameterGroups& groups) {
  std::vector<Names> names;
  for (const ParameterGroup& group : groups) names.push_back(group.parameters.keys());
  return names;
}

std::map<std::string, double> factors_of(const ParameterGroups& groups) {
  std::map<std::string, double> factors;
  for (const ParameterGroup& group : groups) {
    for (const std::string& name : group.parameters.keys()) factors[name] = group.lr_factor;
  }
  return factors;
}

// Each weight is 1 and each gradient 1, so a step of SGD takes off the rate times 1 plus the decay.
std::vector<double> after_a_step(const NamedTensors& parameters, const GroupingOptions& options) {
  SGD optimizer(group_parameters(parameters, options), {.lr = 0.5, .weight_decay = 0.5});
  for (const auto& item : parameters) item->mutable_grad() = torch::ones_like(*item);
  optimizer.step();
  std::vector<double> values;
  for (const auto& item : parameters) values.push_back(item->mean().item<double>());
  return values;
}

TEST(Grouping, NormsAndBiasesDoNotDecay) {
  const auto model = [] { return with_axes({{"a.weight", 2}, {"a.bias", 2}, {"norm.weight", 1}, {"t", 0}, {"p", 3}}); };
  EXPECT_THAT(after_a_step(model(), {}), ElementsAre(0.25, 0.5, 0.5, 0.5, 0.25));
  EXPECT_THAT(after_a_step(model(), {.no_decay = {"p"}}), ElementsAre(0.25, 0.5, 0.5, 0.5, 0.5));
  EXPECT_THAT(after_a_step(model(), {.decay_vectors = true, .no_decay = {"t"}}),
              ElementsAre(0.25, 0.25, 0.25, 0.5, 0.25));
}

TEST(Grouping, TheFirstPatternGivesTheOptions) {
  const NamedTensors model = with_axes({{"head.weight", 2}, {"head.bias", 1}, {"header.weight", 2}, {"body", 2}});
  EXPECT_THAT(after_a_step(model, {.by_name = {{"head", {.lr = 0.125, .weight_decay = 1}}, {"*.weight", {.lr = 1}}},
                                   .layers = {"head.bias"},
                                   .layer_decay = 0.5}),
              ElementsAre(0.75, 0.9375, -0.5, 0.25));
}

// BEiT gives the embeddings of a model with 12 blocks the power 13, block i the power 12 - i, and the rest the power 0.
TEST(Grouping, RatesFallAsInBeit) {
  std::vector<std::pair<std::string, size_t>> axes = {{"cls_token", 3}, {"pos_embed", 3}, {"patch_embed.weight", 4}};
  for (int block = 0; block < 12; ++block) {
    axes.emplace_back(c10::str("blocks.", block, ".fc.weight"), 2);
    axes.emplace_back(c10::str("blocks.", block, ".fc.bias"), 1);
  }
  axes.insert(axes.end(), {{"norm.weight", 1}, {"head.weight", 2}});
  const GroupingOptions options{.no_decay = {"cls_token", "pos_embed"},
                                .layers = {"cls_token|pos_embed|patch_embed", "blocks.#"},
                                .layer_decay = 0.75};
  const ParameterGroups groups = group_parameters(with_axes(axes), options);
  EXPECT_EQ(groups.size(), 28);
  for (const auto& [name, factor] : std::map<std::string, double>{{"cls_token", 0.023757264018058777},
                                                                  {"patch_embed.weight", 0.023757264018058777},
                                                                  {"blocks.0.fc.bias", 0.03167635202407837},
                                                                  {"blocks.2.fc.weight", 0.056313514709472656},
                                                                  {"blocks.10.fc.weight", 0.5625},
                                                                  {"blocks.11.fc.weight", 0.75},
                                                                  {"norm.weight", 1},
                                                                  {"head.weight", 1}}) {
    EXPECT_DOUBLE_EQ(factors_of(groups).at(name), factor) << name;
  }
}

TEST(Grouping, LayersAreTheNumbersThatOccur) {
  const NamedTensors model = with_axes({{"s1.b.0.w", 2}, {"s0.b.10.w", 2}, {"s0.b.2.w", 2}, {"s0.bridge", 2}});
  const ParameterGroups groups = group_parameters(model, {.layers = {"s#.b.#"}, .layer_decay = 0.5});
  EXPECT_EQ(factors_of(groups), (std::map<std::string, double>{
                                    {"s0.bridge", 1}, {"s1.b.0.w", 0.5}, {"s0.b.10.w", 0.25}, {"s0.b.2.w", 0.125}}));
}

TEST(Grouping, ATiedParameterMatchesByAnyNameAndIsListedOnce) {
  NamedTensors model = with_axes({{"table.weight", 2}, {"body.weight", 2}});
  model.insert("head.weight", at::Tensor(model["table.weight"]));
  for (const std::string name : {"table", "head"}) {
    for (const GroupingOptions& options : {GroupingOptions{.no_decay = {name}},
                                           {.by_name = {{name, {.lr = 1}}}},
                                           {.layers = {name}, .layer_decay = 0.5}})
      EXPECT_THAT(names_of(group_parameters(model, options)), ElementsAre(Names{"body.weight"}, Names{"table.weight"}));
  }
  EXPECT_EQ(factors_of(group_parameters(model, {.layers = {"table", "body", "head"}, .layer_decay = 0.5})),
            (std::map<std::string, double>{{"table.weight", 0.125}, {"body.weight", 0.25}}));
}

TEST(Grouping, TheOrderDependsOnlyOnNamesAndShapes) {
  std::vector<std::pair<std::string, size_t>> axes = {{"0.bias", 1}, {"0.w", 2}, {"1.w", 2}, {"gate", 2}, {"head", 2}};
  for (const double decay : {1.0, 0.5}) {
    const NamedTensors model = with_axes(axes);
    model["0.w"].set_requires_grad(decay == 1);
    EXPECT_THAT(names_of(group_parameters(model, {.by_name = {{"gate", {}}}, .layers = {"#"}, .layer_decay = decay})),
                ElementsAre(Names{"head"}, Names{"gate"}, Names{"1.w"}, Names{"0.w"}, Names{"0.bias"}));
    std::ranges::reverse(axes);
  }
}

TEST(Grouping, RefusesWhatWouldHaveNoEffect) {
  const NamedTensors model = with_axes({{"head.weight", 2}, {"norm.weight", 1}});
  for (const std::string pattern : {"hea", "weight", "", "head.#", "head.weight.*"})
    EXPECT_ERROR("'" + pattern + "' in no_decay matches no", group_parameters(model, {.no_decay = {pattern}}));
  EXPECT_ERROR("'nrom' in layers matches no", group_parameters(model, {.layers = {"head|nrom"}}));
  EXPECT_ERROR("'tail' in by_name matches no", group_parameters(model, {.by_name = {{"tail", {}}}}));
  EXPECT_ERROR("'head' in by_name has no effect", group_parameters(model, {.by_name = {{"*", {}}, {"head", {}}}}));
  EXPECT_ERROR("'head' in layers has no effect", group_parameters(model, {.layers = {"*", "head"}}));
  EXPECT_ERROR("set decay_vectors", group_parameters(model, {.by_name = {{"norm", {.weight_decay = 0.1}}}}));
  EXPECT_ERROR("layer_decay needs", group_parameters(model, {.layer_decay = 0.5}));
  for (const double decay : {0.0, 1.5, std::nan("")})
    EXPECT_ERROR("layer_decay must be", group_parameters(model, {.layers = {"head"}, .layer_decay = decay}));
  EXPECT_ERROR("'tail' in excluded matches no", split_for_muon(nn::Linear(1, 1), {"tail"}));
}

TEST(Grouping, MuonGetsTheHiddenMatrices) {
  nn::Module model;
  const auto head = model.register_module("head", std::make_shared<nn::Module>());
  head->register_parameter("weight", model.register_module("table", nn::Embedding(3, 2))->weight);
  model.register_module("bag", nn::EmbeddingBag(3, 2));
  model.register_module("again", model.register_module("hidden", nn::Linear(2, 2)));
  model.register_module("line", nn::Conv1d(nn::Conv1dOptions(2, 2, 1).bias(false)));
  model.register_module("plane", nn::Conv2d(nn::Conv2dOptions(2, 2, 1).bias(false)))->weight.set_requires_grad(false);
  model.register_module("norm", nn::LayerNorm(nn::LayerNormOptions({2, 2})));
  model.register_module("out", nn::Linear(nn::LinearOptions(2, 2).bias(false)));
  torch::jit::Module script("__torch__.torch.nn.modules.sparse.Embedding");
  script.register_parameter("weight", torch::ones({3, 2}), /*is_buffer=*/false);
  model.register_module("scripted", std::make_shared<ScriptModule>(script));
  const auto [matrices, rest] = split_for_muon(model, {"out"});
  EXPECT_THAT(matrices.keys(), ElementsAre("hidden.weight", "again.weight", "plane.weight"));
  EXPECT_THAT(rest.keys(), ElementsAre("head.weight", "table.weight", "bag.weight", "hidden.bias", "again.bias",
                                       "line.weight", "norm.weight", "norm.bias", "out.weight", "scripted.weight"));
  EXPECT_THAT(split_for_muon(model, {"again"}).matrices.keys(), ElementsAre("plane.weight", "out.weight"));
}

TEST(Grouping, OneCyclesPeakKeepsTheFactors) {
  const auto weight = [](const char* name) { return NamedTensors({{name, torch::ones({1}, torch::requires_grad())}}); };
  SGD optimizer(ParameterGroups{{.parameters = weight("a")}, {.parameters = weight("b"), .lr_factor = 0.25}});
  optimizer.set_group_options(1, {.momentum = 0.5});
  const OneCycle schedule(optimizer, {.steps = 10, .max_lr = 25});
  EXPECT_DOUBLE_EQ(optimizer.param_groups()[0].options().get_lr(), 1);
  EXPECT_DOUBLE_EQ(optimizer.param_groups()[1].options().get_lr(), 0.25);
}

class GroupedRun : public LibraryTest {};
AMPGUARD_RUN_ON_EACH_BACKEND(GroupedRun);

TEST_P(GroupedRun, KeepsItsFactorsUnderAScheduleAndResumesOnRanks) {
  const Scratch scratch;
  on_ranks(2, device(), [&](const SharedRanks& ranks) {
    const auto train = [&](Split split, int64_t steps, const std::string& name) {
      Tagger model(ranks->device());
      AdamW optimizer(
          group_parameters(model.named_parameters(), {.layers = {"embedding", "lstm.*_l#"}, .layer_decay = 0.5}),
          {.lr = 0.125});
      WarmupLinear schedule(optimizer, {.warmup = 0, .steps = 8});
      Trainer trainer(model, optimizer, model.loss_function(),
                      with_ranks({.scheduler = &schedule}, ranks, split, model.wrappable()));
      trainer.fit(sampled(Tagger::rows(12), 2, ranks),
                  {.max_steps = steps, .save_to = scratch / c10::str(name, static_cast<int>(split)), .resume = true});
      std::vector<double> factors;
      for (const auto& group : optimizer.param_groups())
        factors.push_back(group.options().get_lr() / (0.125 * (1 - (static_cast<double>(steps) / 8))));
      EXPECT_THAT(factors, ElementsAre(1, 1, 0.5, 0.5, 0.25, 0.25, 0.125));
      return model.whole();
    };
    for (const Split split : kAllSplits) {
      const NamedTensors unbroken = train(split, 4, "unbroken");
      train(split, 2, "broken");
      EXPECT_TENSORS(train(split, 4, "broken"), unbroken);
    }
  });
}

// A new parameter is compared with its neighbour in memory, and here that is a weight which has given its memory up.
TEST_P(GroupedRun, GainsAGroupBesideAWrappedModule) {
  on_ranks(2, device(), [&](const SharedRanks& ranks) {
    Tagger model(ranks->device());
    Tensors late;
    for (int index = 0; index < 200; ++index)
      late.push_back(torch::ones({1 + index}, ranks->device()).requires_grad_());
    AdamW optimizer(model.named_parameters());
    EXPECT_EQ(optimizer.master_weights().size(), model.parameters().size());
    Trainer trainer(model, optimizer, model.loss_function(),
                    with_ranks({}, ranks, Split::kModulesToo, model.wrappable()));
    optimizer.add_group(late);
    EXPECT_TRUE(trainer.train_batch({Tagger::rows(2)}).step.value().applied());
  });
}

TEST(Grouping, SwasRateKeepsTheFactorsAndALateGroupStaysCompact) {
  const Scratch scratch;
  const auto run = [&](bool resumes) {
    torch::nn::Linear model(1, 1);
    cast_weights(*model, at::kBFloat16);
    SGD optimizer(ParameterGroups{{.parameters = {{"weight", model->weight}}, .lr_factor = 0.25}}, {.momentum = 0.5});
    if (!resumes) optimizer.add_group({{"bias", model->bias}}, {.compact = true});
    Trainer trainer(model, optimizer, [&](const Batch& batch) { return model(batch[0]).sum(); },
                    {.swa = SwaOptions{.start_epoch = 0, .lr = 0.5, .anneal_epochs = 0}});
    if (resumes) trainer.load(scratch / "run", {.other_groups = true});
    trainer.train_batch({torch::ones({1, 1}, at::kBFloat16)});
    trainer.save(scratch / "run");
    EXPECT_EQ(optimizer.param_groups()[0].options().get_lr(), 0.125);
    EXPECT_EQ(optimizer.param_groups()[1].options().get_lr(), 0.5);
    EXPECT_EQ(optimizer.state_dict()["parameter/bias/first_moment"].scalar_type(), at::kBFloat16);
  };
  run(/*resumes=*/false);
  run(/*resumes=*/true);
}

}  // namespace
}  // namespace ampguard::testing
