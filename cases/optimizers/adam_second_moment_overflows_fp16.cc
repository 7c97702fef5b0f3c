#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/warner-benjamin/optimi/pull/15",
      .symptom = "With fp16 weights, Adam's moments overflow or underflow, and a loss scale does not mend that.",
      .cause =
          "The moments are fp16 too, and the squares of the gradients can span more than that type's range. A loss "
          "scale "
          "moves both ends at once."};
  // Adam's first step moves each weight by the rate, whatever the size of its gradient. Of the squares, after the
  // factor 1 - beta2, the first is above fp16's range and the second below it.
  const Values gradients = {0x1p14, 0x1p-10};
  // With this eps, which fp16 can hold, the division is not by zero.
  static constexpr double kEps = 0x1p-22;

  Check& check = failure.add("both_weights_move_by_the_rate", Recipe::kStock);
  check.expect = [](Expect& expect) { expect.values("weights", {0.75, 0.75}); };
  check.reported = [=](Run& run) {
    const Scripted model(run, {1, 1}, at::kHalf);
    torch::optim::Adam optimizer(model.parameters(), torch::optim::AdamOptions(0.25).eps(kEps));
    plain_step(run, optimizer, model.loss(gradients));
    run.observe("weights", model.w);
  };
  // The first weight is divided by inf and stays. The second is divided by eps alone, and moves by 2^10.
  check.symptom = {.violates = {"weights"},
                   .shows = [](Expect& shown) { shown.values("weights", {1, -1023}, {.relative = 0x1p-9}); }};
  check.fixed = [=](Run& run) {
    const Scripted model(run, {1, 1}, at::kHalf);
    Adam optimizer(model.named_parameters(), {.lr = 0.25, .eps = kEps});
    GradScaler scaler(run.device());
    // The gradient overflows until the scale has come down to 2.
    while (run.steps_applied() == 0) scaled_step(run, scaler, optimizer, model.loss(gradients));
    run.observe("weights", model.w);
  };
}

}  // namespace ampguard::harness
