#include "harness/case.h"
#include "harness/upstream/fused_scaling.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/huggingface/accelerate/issues/4242",
      .symptom = "With fused AdamW, the flag for a skipped step stays false after an overflow has skipped one.",
      .cause = "The flag says whether the optimizer's step was called, and a fused one is called and skips inside."};
  const auto two_batches = [](Run& run, const Scripted& model, const std::function<bool(const at::Tensor&)>& skips) {
    run.observe("overflow said to be skipped", skips(model.loss({INFINITY})));
    run.observe("clean step said to be skipped", skips(model.loss({1})));
    run.observe("weight", model.w);
  };

  Check& check = failure.add("the_flag_follows_the_kernel", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.equal("overflow said to be skipped", 1);
    expect.equal("clean step said to be skipped", 0);
    expect.values("weight", {-1}, {.absolute = 1e-4});
  };
  check.reported = [=](Run& run) {
    const Scripted model(run, {0});
    const at::Tensor first_moment = run.tensor({0});
    const at::Tensor second_moment = run.tensor({0});
    const at::Tensor steps = run.tensor({0});
    bool was_called = false;
    const auto fused_adamw = [&](const at::Tensor& scale, const at::Tensor& found_inf) {
      was_called = true;
      at::_fused_adamw_({model.w}, {model.w.grad()}, {first_moment}, {second_moment}, {}, {steps.add_(1)}, /*lr=*/1.0,
                        /*beta1=*/0.9, /*beta2=*/0.999, /*weight_decay=*/0.01, /*eps=*/1e-8, /*amsgrad=*/false,
                        /*maximize=*/false, scale, found_inf);
      steps.sub_(found_inf);
    };
    upstream::FusedScaling scaler(run);
    two_batches(run, model, [&](const at::Tensor& loss) {
      scaler.iterate(model.w, loss, fused_adamw);
      return !std::exchange(was_called, false);
    });
  };
  check.symptom = {.violates = {"overflow said to be skipped"}};
  check.fixed = [=](Run& run) {
    const Scripted model(run, {0});
    AdamW optimizer(model.named_parameters(), {.lr = 1});
    GradScaler scaler(run.device());
    two_batches(run, model,
                [&](const at::Tensor& loss) { return !scaled_step(run, scaler, optimizer, loss).applied(); });
  };
}

}  // namespace ampguard::harness
