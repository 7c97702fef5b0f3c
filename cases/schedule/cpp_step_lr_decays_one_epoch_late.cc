#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/pytorch/issues/54393",
      .symptom = "StepLR lowers the rate one epoch later than its documentation says.",
      .cause =
          "The C++ scheduler looks at its count before it adds the epoch that has just ended. The report is about "
          "Python, where a reply could not repeat it."};
  // Each epoch is one step with the gradient 1, so the weight falls by the sum of the rates.
  const auto five_epochs = [](Run& run, const Scripted& model, torch::optim::Optimizer& optimizer,
                              torch::optim::LRScheduler& scheduler) {
    Values rates;
    for (int epoch = 0; epoch < 5; ++epoch) {
      rates.push_back(optimizer.param_groups()[0].options().get_lr());
      plain_step(run, optimizer, model.loss({1}));
      scheduler.step();
    }
    run.observe("rates", run.tensor(rates));
    run.observe("weight", model.w);
  };

  Check& check = failure.add("the_rate_halves_after_every_two_epochs", Recipe::kStock);
  check.expect = [](Expect& expect) {
    expect.values("rates", {1, 1, 0.5, 0.5, 0.25});
    expect.values("weight", {-3.25});
  };
  check.reported = [=](Run& run) {
    const Scripted model(run, {0});
    torch::optim::SGD optimizer(model.parameters(), 1);
    torch::optim::StepLR scheduler(optimizer, 2, 0.5);
    five_epochs(run, model, optimizer, scheduler);
  };
  check.symptom = {.violates = {"rates", "weight"},
                   .shows = [](Expect& shown) { shown.values("rates", {1, 1, 1, 0.5, 0.5}); }};
  check.fixed = [=](Run& run) {
    const Scripted model(run, {0});
    SGD optimizer(model.named_parameters(), {.lr = 1});
    StepDecay scheduler(optimizer, {.step_size = 2, .gamma = 0.5});
    five_epochs(run, model, optimizer, scheduler);
  };
  const auto with_libtorchs_optimizer = [=](Run& run) {
    const Scripted model(run, {0});
    torch::optim::SGD optimizer(model.parameters(), 1);
    StepDecay scheduler(optimizer, {.step_size = 2, .gamma = 0.5});
    five_epochs(run, model, optimizer, scheduler);
  };
  check.also.push_back({.name = "LibTorch's optimizer", .arm = with_libtorchs_optimizer});
}

}  // namespace ampguard::harness
