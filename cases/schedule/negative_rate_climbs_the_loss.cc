#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/30889",
                    .symptom = "A negative learning rate is accepted if it is set after the optimizer has been built.",
                    .cause = "Only the constructor checks the rate."};
  // Adam's first step moves a weight by the rate, and a positive gradient must never raise it.
  const auto set_and_step = [](Run& run, const Scripted& model, torch::optim::Optimizer& optimizer) {
    run.observe("refused", throws<c10::ValueError>([&] {
                  optimizer.param_groups()[0].options().set_lr(-0.1);
                  plain_step(run, optimizer, model.loss({1}));
                }));
    run.observe("weight", model.w);
  };

  Check& check = failure.add("no_step_is_taken_at_that_rate", Recipe::kStock);
  check.expect = [](Expect& expect) {
    expect.equal("refused", 1);
    expect.values("weight", {1});
  };
  check.reported = [=](Run& run) {
    const Scripted model(run, {1});
    torch::optim::Adam optimizer(model.parameters(), 0.1);
    set_and_step(run, model, optimizer);
  };
  check.symptom = {.violates = {"refused", "weight"},
                   .shows = [](Expect& shown) { shown.values("weight", {1.1}, {.relative = 1e-6}); }};
  check.fixed = [=](Run& run) {
    const Scripted model(run, {1});
    Adam optimizer(model.parameters(), {.lr = 0.1});
    set_and_step(run, model, optimizer);
  };
}

}  // namespace ampguard::harness
