#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/google-deepmind/optax/issues/1784",
                    .symptom = "In fp16, RMSprop's update is NaN if the first gradient is zero.",
                    .cause = "Its eps of 1e-8 rounds to 0, and so does the whole denominator."};
  using Step = std::function<void(torch::optim::Optimizer&, const Scripted&, double slope)>;
  const auto two_steps = [](Run& run, const Step& step) {
    const Scripted model(run, {1}, at::kHalf);
    torch::optim::RMSprop optimizer(model.parameters(), 0.025);
    step(optimizer, model, 0);
    run.observe("weight after a zero gradient", model.w);
    step(optimizer, model, 4000);
    run.observe("weight after a large one", model.w);
  };

  Check& check = failure.add("a_zero_gradient_changes_nothing", Recipe::kStock);
  check.expect = [](Expect& expect) {
    expect.values("weight after a zero gradient", {1});
    expect.values("weight after a large one", {0.75});  // The step is 0.025 / sqrt(1 - 0.99).
  };
  check.reported = [=](Run& run) {
    two_steps(run, [&](auto& optimizer, const Scripted& model, double slope) {
      plain_step(run, optimizer, model.loss({slope}));
    });
  };
  check.symptom = {.violates = {"weight after a zero gradient", "weight after a large one"},
                   .shows = [](Expect& shown) { shown.values("weight after a zero gradient", {NAN}); }};
  check.fixed = [=](Run& run) {
    GradScaler scaler(run.device());
    two_steps(run, [&](auto& optimizer, const Scripted& model, double slope) {
      // The large gradient overflows until the scale has come down to 16.
      const int64_t before = run.steps_applied();
      while (run.steps_applied() == before) scaled_step(run, scaler, optimizer, model.loss({slope}));
    });
  };
}

}  // namespace ampguard::harness
