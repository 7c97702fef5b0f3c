#include "cases/muon/matrices.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/pull/194664",
                    .symptom = "With bf16 weights and no Nesterov, each step leaves Muon's momentum with a norm of 1.",
                    .cause = "A cast of a bf16 momentum to bf16 makes no copy, and the result is normalized in place."};
  constexpr int64_t kRows = 8;
  constexpr int64_t kColumns = 5;
  const Values ones(kRows * kColumns, 1);

  Check& check = failure.add("the_momentum_is_the_gradients_average", Recipe::kModelled);
  // A bf16 momentum may be either neighbor of 0.1.
  check.expect = [=](Expect& expect) { expect.values("momentum", Values(ones.size(), 0.1), {.relative = 0x1p-7}); };
  check.reported = [=](Run& run) {
    const Matrix model(run, {kRows, kColumns}, at::kBFloat16);
    model.loss_of(ones).backward();
    const at::Tensor momentum = at::zeros_like(model.w).lerp_(model.w.grad(), 1 - 0.9);
    model.w.detach().sub_(newton_schulz(momentum.to(at::kBFloat16)), 1e-3);
    run.observe("momentum", momentum);
  };
  check.symptom = {.violates = {"momentum"}, .shows = [=](Expect& shown) {
                     shown.values("momentum", Values(ones.size(), 1 / std::sqrt(ones.size())), {.relative = 0x1p-7});
                   }};
  const auto one_step = [=](bool compact) {
    return [=](Run& run) {
      const Matrix model(run, {kRows, kColumns}, at::kBFloat16);
      Muon optimizer(model.named_parameters(), {.momentum = 0.9, .nesterov = false, .compact = compact});
      plain_step(run, optimizer, model.loss_of(ones));
      run.observe("momentum", momentum_of(optimizer));
    };
  };
  check.fixed = one_step(/*compact=*/false);
  check.also.push_back({.name = "compact, where the momentum is bf16", .arm = one_step(/*compact=*/true)});
}

}  // namespace ampguard::harness
