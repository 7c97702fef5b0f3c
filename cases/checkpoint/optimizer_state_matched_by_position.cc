#include "harness/case.h"

namespace ampguard::harness {
namespace {

struct TwoWeights : nn::Module {
  TwoWeights(const Run& run, const std::vector<std::string>& names) {
    for (const std::string& name : names) register_parameter(name, run.tensor({0}));
  }
  at::Tensor weights() const { return torch::cat({named_parameters()["a"], named_parameters()["b"]}); }
};
using Model = std::shared_ptr<TwoWeights>;

struct Archives {
  static void save(const Model& model, torch::optim::Optimizer& optimizer, const std::string& path) {
    torch::save(model, path + ".model");
    torch::save(optimizer, path);
  }
  static void load(Model model, torch::optim::Optimizer& optimizer, const std::string& path) {
    torch::load(model, path + ".model");
    torch::load(optimizer, path);
  }
};

struct OneCheckpoint {
  static void save(const Model& model, torch::optim::Optimizer& optimizer, const std::string& path) {
    Checkpoint().add("model", *model).add("optimizer", optimizer).save(path);
  }
  static void load(const Model& model, torch::optim::Optimizer& optimizer, const std::string& path) {
    Checkpoint().add("model", *model).add("optimizer", optimizer).load(path);
  }
};

// The run takes one step, and a model that registers its weights the other way round takes the second.
template <class Files, class MakeOptimizer>
Arm resumed_in_another_order(MakeOptimizer make_optimizer) {
  return [=](Run& run) {
    const auto before = std::make_shared<TwoWeights>(run, std::vector<std::string>{"a", "b"});
    auto saved = make_optimizer(*before);
    plain_step(run, saved, before->weights().dot(run.tensor({1, 8})));
    Files::save(before, saved, run.path("run"));

    const auto after = std::make_shared<TwoWeights>(run, std::vector<std::string>{"b", "a"});
    auto loaded = make_optimizer(*after);
    Files::load(after, loaded, run.path("run"));
    plain_step(run, loaded, after->weights().dot(run.tensor({1, 8})));
    run.observe("weights", after->weights());
  };
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/pytorch/issues/1489",
      .symptom = "After two layers change places in the code, a resumed run gives each the momentum of the other.",
      .cause = "Saved weights are matched to parameters by name, but the optimizer's state by position."};
  const auto stock = [](const TwoWeights& model) {
    return torch::optim::SGD(model.parameters(), torch::optim::SGDOptions(1).momentum(0.5));
  };
  const auto named = [](const TwoWeights& model) { return SGD(model.named_parameters(), {.lr = 1, .momentum = 0.5}); };
  const auto unnamed = [](const TwoWeights& model) { return SGD(model.parameters(), {.lr = 1, .momentum = 0.5}); };

  Check& check = failure.add("each_weight_gets_its_own_momentum", Recipe::kStock);
  // The gradients are 1 and 8. The first step moves a weight by its gradient, and the second by 1.5 times that.
  check.expect = [](Expect& expect) { expect.values("weights", {-2.5, -20}); };
  check.reported = resumed_in_another_order<Archives>(stock);
  check.symptom = {.violates = {"weights"}, .shows = [](Expect& shown) { shown.values("weights", {-6, -16.5}); }};
  check.fixed = resumed_in_another_order<OneCheckpoint>(unnamed);
  check.also.push_back({.name = "LibTorch's optimizer", .arm = resumed_in_another_order<OneCheckpoint>(stock)});
  check.also.push_back({.name = "named parameters", .arm = resumed_in_another_order<OneCheckpoint>(named)});
  check.also.push_back({.name = "named parameters and torch::load", .arm = resumed_in_another_order<Archives>(named)});
}

}  // namespace ampguard::harness
