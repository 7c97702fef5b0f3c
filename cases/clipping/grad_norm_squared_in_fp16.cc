#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/facebookresearch/fairscale/pull/263",
                    .symptom = "Finite fp16 gradients with a norm in the thousands get an infinite norm.",
                    .cause = "The norm is squared in fp16 on its way to being summed over shards."};
  Check& check = failure.add("the_norm_is_finite", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.equal("norm", 5000);
    expect.values("weights", {-0.6, -0.8}, {.absolute = 1e-3});
  };
  check.reported = [](Run& run) {
    const Scripted model(run, {0, 0}, at::kHalf);
    model.loss({3000, 4000}).backward();
    const at::Tensor norm = model.w.grad().norm().square().sqrt();
    model.w.grad().mul_(norm.reciprocal().clamp_max(1));
    torch::optim::SGD(model.parameters(), 1).step();
    run.observe("norm", norm);
    run.observe("weights", model.w);
  };
  check.symptom = {.violates = {"norm", "weights"}, .shows = [](Expect& shown) {
                     shown.equal("norm", INFINITY);
                     shown.values("weights", {0, 0});
                   }};
  check.fixed = [](Run& run) {
    const Scripted model(run, {0, 0}, at::kHalf);
    SGD optimizer(model.named_parameters(), {.lr = 1, .max_grad_norm = 1});
    GradScaler scaler(run.device(), {.enabled = false});  // The report's gradients carry no scale.
    run.observe("norm", scaled_step(run, scaler, optimizer, model.loss({3000, 4000})).grad_norm());
    run.observe("weights", model.w);
  };
  const auto own_calls = [](Run& run) {
    const Scripted model(run, {0, 0}, at::kHalf);
    SGD optimizer(model.named_parameters(), {.lr = 1, .max_grad_norm = 1});
    plain_step(run, optimizer, model.loss({3000, 4000}));
  };
  check.also.push_back({.name = "the report's own calls", .arm = own_calls, .refusal = "with no loss scale"});
  const auto with_stock_sgd = [](Run& run) {
    Scripted model(run, {0, 0}, at::kHalf);
    torch::optim::SGD optimizer(model.parameters(), 1);
    const TrainerOptions options = {.scaler = {{.enabled = false}}, .max_grad_norm = 1};
    run.observe("norm", train(run, model, optimizer, {gradient({3000, 4000})}, options).at(0).grad_norm());
    run.observe("weights", model.w);
  };
  check.also.push_back({.name = "LibTorch's optimizer, as in the report", .arm = with_stock_sgd});
}

}  // namespace ampguard::harness
