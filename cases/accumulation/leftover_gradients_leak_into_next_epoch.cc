#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/huggingface/transformers/issues/22082",
      .symptom = "The first step of each later epoch sums more micro-batches than a window has, so it is too large.",
      .cause = "The place in the window begins anew with each epoch, but the leftover gradients are kept."};
  static constexpr int64_t kWindow = 2;
  static constexpr int64_t kSteps = 3;
  // All gradients are 1, so a step is -1 whether the leftover batch makes a short window or opens the next one.
  const auto with = [](const std::function<void(Run&, Scripted&, const std::vector<Batch>&)>& fit) -> Arm {
    return [=](Run& run) {
      Scripted model(run, {0});
      fit(run, model, std::vector<Batch>(3, gradient({1})));
      run.observe("steps applied", run.steps_applied());
      run.observe("weight", model.w);
    };
  };

  Check& check = failure.add("each_step_is_a_mean", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.equal("steps applied", kSteps);
    expect.values("weight", {-3});
  };
  check.reported = with([](Run& run, Scripted& model, const std::vector<Batch>& epoch) {
    torch::optim::SGD optimizer(model.parameters(), 1);
    for (size_t index = 0; run.steps_applied() < kSteps; index = (index + 1) % epoch.size()) {
      (model.loss_function()(epoch[index]).value().mean / kWindow).backward();
      if ((index + 1) % kWindow != 0) continue;
      optimizer.step();
      optimizer.zero_grad();
      run.record({.loss = std::nullopt, .applied = true});
    }
  });
  check.symptom = {.violates = {"weight"}, .shows = [](Expect& shown) { shown.values("weight", {-1 - 1.5 - 1.5}); }};
  check.fixed = with([](Run& run, Scripted& model, const std::vector<Batch>& epoch) {
    SGD optimizer(model.named_parameters(), {.lr = 1});
    trainer_for(run, model, optimizer, model.loss_function(), {.accumulate = kWindow})
        .fit(epoch, {.max_steps = kSteps});
  });
}

}  // namespace ampguard::harness
