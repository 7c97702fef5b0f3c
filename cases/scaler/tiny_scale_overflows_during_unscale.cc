#include "harness/case.h"
#include "harness/upstream/python_scaler.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/pytorch/issues/99640",
      .symptom = "With a scale far below 1, a step that passed the finite check writes inf into the weights.",
      .cause = "LibTorch's operator checks each gradient before dividing it by the scale, and the division overflows."};
  static constexpr double kScale = 0x1p-10;
  static constexpr double kGradient = 0x1p130;  // The gradient fits fp32 only while it is scaled.

  Check& check = failure.add("the_unscaled_gradient_is_checked", Recipe::kStock);
  check.expect = [](Expect& expect) {
    expect.values("weight", {1});
    expect.equal("steps applied", 0);
  };
  check.reported = [](Run& run) {
    const Scripted model(run, {1});
    torch::optim::SGD optimizer(model.parameters(), 0.1);
    upstream::PythonScaler(run, {.init_scale = kScale}).iterate(optimizer, model.loss({kGradient}));
    run.observe("weight", model.w);
    run.observe("steps applied", run.steps_applied());
  };
  check.symptom = {.violates = {"weight", "steps applied"},
                   .shows = [](Expect& shown) { shown.values("weight", {-HUGE_VAL}); }};
  const auto with_our_scaler = [](Run& run, const GradScalerOptions& options) {
    const Scripted model(run, {1});
    SGD optimizer(model.named_parameters(), {.lr = 0.1});
    GradScaler scaler(run.device(), options);
    scaled_step(run, scaler, optimizer, model.loss({kGradient}));
    run.observe("weight", model.w);
    run.observe("steps applied", run.steps_applied());
  };
  check.fixed = [=](Run& run) { with_our_scaler(run, {.init_scale = kScale, .min_scale = kScale}); };
  // The default floor is 1, so a scale this small has to be asked for.
  check.also.push_back({.name = "the report's own calls",
                        .arm = [=](Run& run) { with_our_scaler(run, {.init_scale = kScale}); },
                        .refusal = "between min_scale"});
  // A scaler unscales as backward ends, but a Trainer leaves that to the step's own kernels.
  const auto with_a_trainer = [](Run& run) {
    Scripted model(run, {1});
    SGD optimizer(model.named_parameters(), {.lr = 0.1});
    const GradScalerOptions scaler = {.init_scale = kScale, .min_scale = kScale};
    trainer_for(run, model, optimizer, model.loss_function(), {.scaler = scaler}).train_batch(gradient({kGradient}));
    run.observe("weight", model.w);
    run.observe("steps applied", run.steps_applied());
  };
  check.also.push_back({.name = "a Trainer", .arm = with_a_trainer});
}

}  // namespace ampguard::harness
