#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/46849",
                    .symptom = "Clipping turns finite fp32 gradients of about 1e20 into zeros, and says nothing.",
                    .cause = "Their squares overflow, so the norm is inf and the factor is 0."};
  const Values gradients = {3e20, 4e20};

  Check& check = failure.add("they_are_clipped_to_the_limit", Recipe::kStock);
  check.expect = [](Expect& expect) {
    expect.equal("norm", 5e20, {.relative = 1e-6});
    expect.values("weights", {-0.6, -0.8}, {.relative = 1e-6});
  };
  check.reported = [=](Run& run) {
    const Scripted model(run, {0, 0});
    torch::optim::SGD optimizer(model.parameters(), 1);
    model.loss(gradients).backward();
    run.observe("norm", nn::utils::clip_grad_norm_(model.parameters(), 1));
    optimizer.step();
    run.observe("weights", model.w);
  };
  check.symptom = {.violates = {"norm", "weights"}, .shows = [](Expect& shown) {
                     shown.equal("norm", INFINITY);
                     shown.values("weights", {0, 0});
                   }};
  const auto by_trainer = [=](Run& run, Scripted& model, torch::optim::Optimizer& optimizer) {
    const auto steps =
        train(run, model, optimizer, {gradient(gradients)}, {.precision = at::kHalf, .max_grad_norm = 1});
    run.observe("norm", steps.at(0).grad_norm());
    run.observe("weights", model.w);
  };
  check.fixed = [=](Run& run) {
    Scripted model(run, {0, 0});
    SGD optimizer(model.named_parameters(), {.lr = 1});
    by_trainer(run, model, optimizer);
  };
  check.also.push_back({.name = "LibTorch's optimizer", .arm = [=](Run& run) {
                          Scripted model(run, {0, 0});
                          torch::optim::SGD optimizer(model.parameters(), 1);
                          by_trainer(run, model, optimizer);
                        }});
  const auto in_a_loop = [=](Run& run) {
    const Scripted model(run, {0, 0});
    SGD optimizer(model.named_parameters(), {.lr = 1, .max_grad_norm = 1});
    plain_step(run, optimizer, model.loss(gradients));
    run.observe("norm", optimizer.last_step().grad_norm());
    run.observe("weights", model.w);
  };
  check.also.push_back({.name = "the report's loop, with the optimizer's clipping", .arm = in_a_loop});
}

}  // namespace ampguard::harness
