#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/48518",
                    .symptom = "A C++ optimizer accepts a group whose parameters it already has.",
                    .cause = "It looks for them in its state, which is empty until the first step."};
  const auto add_again_and_step = [](Run& run, const Scripted& model, auto& optimizer) {
    const torch::optim::OptimizerParamGroup again(model.parameters());
    run.observe("refused", throws<c10::Error>([&] { optimizer.add_param_group(again); }));
    plain_step(run, optimizer, model.loss({1}));
    run.observe("weight", model.w);
  };

  Check& check = failure.add("the_second_group_is_refused", Recipe::kStock);
  check.expect = [](Expect& expect) {
    expect.equal("refused", 1);
    expect.values("weight", {0.75});
  };
  check.reported = [=](Run& run) {
    const Scripted model(run, {1});
    torch::optim::SGD optimizer(model.parameters(), 0.25);
    add_again_and_step(run, model, optimizer);
  };
  check.symptom = {.violates = {"refused", "weight"}, .shows = [](Expect& shown) { shown.values("weight", {0.5}); }};
  check.fixed = [=](Run& run) {
    const Scripted model(run, {1});
    SGD optimizer(model.parameters(), {.lr = 0.25});
    add_again_and_step(run, model, optimizer);
  };
  const auto under_another_name = [](Run& run) {
    const Scripted model(run, {1});
    SGD optimizer(model.named_parameters(), {.lr = 0.25});
    optimizer.add_group(model.named_parameters(), {}, "again.");
  };
  check.also.push_back({.name = "under another name", .arm = under_another_name, .refusal = "is already in a group"});
  // LibTorch's add_param_group() is not virtual, so a call through the base class is refused only at the step.
  const auto trained_in_two_groups = [](Run& run, Scripted& model, torch::optim::Optimizer& optimizer) {
    optimizer.add_param_group(torch::optim::OptimizerParamGroup(model.parameters()));
    train(run, model, optimizer, {gradient({1})});
  };
  const auto stock = [=](Run& run) {
    Scripted model(run, {1});
    torch::optim::SGD optimizer(model.parameters(), 0.25);
    trained_in_two_groups(run, model, optimizer);
  };
  check.also.push_back(
      {.name = "a Trainer with LibTorch's optimizer", .arm = stock, .refusal = "is already in a group"});
  const auto through_the_base = [=](Run& run) {
    Scripted model(run, {1});
    SGD optimizer(model.parameters(), {.lr = 0.25});
    trained_in_two_groups(run, model, optimizer);
  };
  check.also.push_back({.name = "through the base class", .arm = through_the_base, .refusal = "is already in a group"});
}

}  // namespace ampguard::harness
