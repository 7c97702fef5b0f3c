#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/apache/mxnet/issues/5384",
      .symptom = "SGD can train fp16 weights, but Adagrad and other adaptive optimizers fail or give NaN.",
      .cause = "Their state does not cope with fp16. LibTorch's Adagrad makes its sum of squares in that type."};
  // The square of the first is past fp16's range, and the second leaves only eps to divide by.
  const Values gradients = {300, 0};

  Check& check = failure.add("the_sum_of_squares_is_wide", Recipe::kStock);
  check.expect = [](Expect& expect) { expect.values("weights", {0.75, 1}); };
  check.reported = [=](Run& run) {
    const Scripted model(run, {1, 1}, at::kHalf);
    torch::optim::Adagrad optimizer(model.parameters(), 0.25);
    plain_step(run, optimizer, model.loss(gradients));
    run.observe("weights", model.w);
  };
  check.symptom = {.violates = {"weights"}, .shows = [](Expect& shown) { shown.values("weights", {1, NAN}); }};
  check.fixed = [=](Run& run) {
    const Scripted model(run, {1, 1}, at::kHalf);
    torch::optim::Adagrad optimizer(model.parameters(), 0.25);  // Adagrad makes its state before there is a master.
    GradScaler scaler(run.device());
    // The gradient overflows until the scale has come down to 128.
    while (run.steps_applied() == 0) scaled_step(run, scaler, optimizer, model.loss(gradients));
    run.observe("weights", model.w);
  };
}

}  // namespace ampguard::harness
