#include "harness/case.h"

namespace ampguard::harness {
namespace {

// Before 2.4, loading put the parameters' state into the optimizer, and nothing of the saved groups.
struct OldSgd : torch::optim::SGD {
  using torch::optim::SGD::SGD;

  void load(torch::serialize::InputArchive& archive) override {
    torch::serialize::InputArchive saved_state;
    archive.read("state", saved_state);
    torch::optim::detail::serialize<torch::optim::SGDParamState>(saved_state, state());
  }
};

// Saves at a lowered rate, loads into an optimizer that was built with another, and takes a step.
template <class Sgd>
void save_load_and_step(Run& run) {
  const Scripted model(run, {0});
  Sgd saved(model.parameters(), {0.1});
  Sgd loaded(model.parameters(), {0.5});
  saved.param_groups()[0].options().set_lr(0.01);
  torch::save(saved, run.path("sgd.pt"));
  torch::load(loaded, run.path("sgd.pt"));
  plain_step(run, loaded, model.loss({1}));
  run.observe("rate", loaded.param_groups()[0].options().get_lr());
  run.observe("weight", model.w);
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/pytorch/pull/125215",
      .symptom = "A loaded C++ optimizer keeps the learning rate that it was built with, not the saved one.",
      .cause = "Before 2.4, loading did not restore the groups' options."};

  for (const Recipe recipe : {Recipe::kStock, Recipe::kModelled}) {
    Check& check = failure.add(recipe == Recipe::kStock ? "in_this_libtorch" : "as_before_2_4", recipe);
    check.fixed_upstream_in = {2, 4};
    check.expect = [](Expect& expect) {
      expect.equal("rate", 0.01);
      expect.values("weight", {-0.01}, {.relative = 1e-6});
    };
    check.reported = recipe == Recipe::kStock ? save_load_and_step<torch::optim::SGD> : save_load_and_step<OldSgd>;
    check.symptom = {.violates = {"rate", "weight"}, .shows = [](Expect& shown) { shown.equal("rate", 0.5); }};
    check.fixed = save_load_and_step<SGD>;
    if (recipe == Recipe::kModelled) check.no_witness = "the bug is in LibTorch's C++ API, which Python cannot call";
  }
}

}  // namespace ampguard::harness
