#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/31367",
                    .symptom = "A negative limit on the norm is accepted, and turns every gradient round.",
                    .cause = "Gradients are multiplied by the limit over their norm, and nothing checks its sign."};
  const auto two_limits = [](Run& run, const Scripted& model,
                             const std::function<void(const at::Tensor& loss, double limit)>& clipped_step) {
    clipped_step(model.loss({3, 4}), 1);
    run.observe("refused", throws<c10::ValueError>([&] { clipped_step(model.loss({3, 4}), -2); }));
    run.observe("weights", model.w);
  };

  Check& check = failure.add("a_negative_limit_is_refused", Recipe::kStock);
  check.expect = [](Expect& expect) {
    expect.equal("refused", 1);
    expect.values("weights", {-0.6, -0.8}, {.absolute = 1e-5});
  };
  check.reported = [=](Run& run) {
    const Scripted model(run, {0, 0});
    torch::optim::SGD optimizer(model.parameters(), 1);
    two_limits(run, model, [&](const at::Tensor& loss, double limit) {
      optimizer.zero_grad();
      loss.backward();
      nn::utils::clip_grad_norm_(model.parameters(), limit);
      optimizer.step();
    });
  };
  check.symptom = {.violates = {"refused", "weights"},
                   .shows = [](Expect& shown) { shown.values("weights", {0.6, 0.8}, {.absolute = 1e-5}); }};
  check.fixed = [=](Run& run) {
    const Scripted model(run, {0, 0});
    SGD optimizer(model.named_parameters(), {.lr = 1});
    GradScaler scaler(run.device());
    two_limits(run, model, [&](const at::Tensor& loss, double limit) {
      optimizer.set_max_grad_norm(limit);
      scaled_step(run, scaler, optimizer, loss);
    });
  };
  check.also.push_back({.name = "the Trainer's option, with LibTorch's optimizer",
                        .arm =
                            [](Run& run) {
                              Scripted model(run, {0, 0});
                              torch::optim::SGD optimizer(model.parameters(), 1);
                              train(run, model, optimizer, {gradient({3, 4})}, {.max_grad_norm = -2});
                            },
                        .refusal = "max_grad_norm"});
}

}  // namespace ampguard::harness
