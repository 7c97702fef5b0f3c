#include "cases/muon/matrices.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/deepspeedai/DeepSpeed/pull/7776",
      .symptom = "Clipping shrinks every step of Muon, and lets a large gradient into the momentum whole.",
      .cause = "The norm is measured and clipped after the gradient has been replaced by the update."};
  // The gradient's norm is 2, so the threshold of 1 halves it.
  constexpr int64_t kSize = 16;
  const Values diagonal(kSize, 0.5);
  const Values elements = diagonal_matrix(diagonal, kSize);
  const auto observe = [](Run& run, const Matrix& model, const at::Tensor& momentum, double norm) {
    run.observe("norm", norm);
    run.observe("momentum", momentum.diagonal());
    run.observe("weight", model.w.diagonal());
  };

  Check& check = failure.add("clipping_comes_before_the_momentum", Recipe::kModelled);
  check.expect = [=](Expect& expect) {
    expect.equal("norm", 2);
    expect.values("momentum", Values(kSize, 0.125), {.relative = 1e-5});
    expect.values("weight", exact_step(diagonal), kIterationInBf16);
  };
  check.reported = [=](Run& run) {
    const Matrix model(run, {kSize, kSize});
    const at::Tensor momentum = at::zeros_like(model.w);
    model.loss_of(elements).backward();
    model.w.mutable_grad() = deepspeed_update(model.w.grad(), momentum, 0.5);
    const double norm = nn::utils::clip_grad_norm_(model.w, 1);
    model.w.detach().sub_(model.w.grad());
    observe(run, model, momentum, norm);
  };
  // The step's norm is the threshold, whatever the gradient.
  check.symptom = {.violates = {"norm", "momentum", "weight"},
                   .shows = [](Expect& shown) { shown.values("weight", Values(kSize, -0.25), {.relative = 1e-5}); }};
  check.fixed = [=](Run& run) {
    Matrix model(run, {kSize, kSize});
    Muon optimizer(model.named_parameters(), {.lr = 1, .momentum = 0.5});
    const std::vector<StepResult> steps = train(run, model, optimizer, {gradient(elements)}, {.max_grad_norm = 1});
    observe(run, model, momentum_of(optimizer), steps.at(0).grad_norm());
  };
  const auto by_hand = [=](Run& run) {
    const Matrix model(run, {kSize, kSize});
    Muon optimizer(model.named_parameters(), {.lr = 1, .momentum = 0.5, .max_grad_norm = 1});
    plain_step(run, optimizer, model.loss_of(elements));
    observe(run, model, momentum_of(optimizer), optimizer.last_step().grad_norm());
  };
  check.also.push_back({.name = "the optimizer's own threshold", .arm = by_hand});
}

}  // namespace ampguard::harness
