#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/Nerogar/OneTrainer/issues/996",
                    .symptom = "AdamW's weight decay has no effect on bf16 weights.",
                    .cause = "Each weight is multiplied in bf16 by a factor so near 1 that it rounds back to itself."};
  // With no gradient, only the decay acts. At a rate of 0.1 and the default decay, its factor is 0.999.
  static constexpr int kSteps = 4;
  const auto in_a_loop = [](Run& run, const Scripted& model, torch::optim::Optimizer& optimizer) {
    for (int step = 0; step < kSteps; ++step) plain_step(run, optimizer, model.loss({0}));
    run.observe("weight", model.w);
  };

  Check& check = failure.add("the_decay_adds_up", Recipe::kStock);
  // The tolerance is half of the gap between the bf16 numbers below 1.
  check.expect = [](Expect& expect) { expect.values("weight", {std::pow(0.999, kSteps)}, {.absolute = 0x1p-9}); };
  check.reported = [=](Run& run) {
    const Scripted model(run, {1}, at::kBFloat16);
    torch::optim::AdamW optimizer(model.parameters(), 0.1);
    in_a_loop(run, model, optimizer);
  };
  check.symptom = {.violates = {"weight"}, .shows = [](Expect& shown) { shown.values("weight", {1}); }};
  check.fixed = [=](Run& run) {
    const Scripted model(run, {1}, at::kBFloat16);
    AdamW optimizer(model.named_parameters(), {.lr = 0.1});
    in_a_loop(run, model, optimizer);
  };
  const auto by_trainer = [](Run& run) {
    Scripted model(run, {1}, at::kBFloat16);
    torch::optim::AdamW optimizer(model.parameters(), 0.1);
    train(run, model, optimizer, std::vector<Batch>(kSteps, gradient({0})));
    run.observe("weight", model.w);
  };
  check.also.push_back({.name = "a Trainer with LibTorch's optimizer", .arm = by_trainer});
}

}  // namespace ampguard::harness
