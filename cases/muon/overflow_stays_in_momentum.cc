#include "cases/muon/matrices.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/deepspeedai/DeepSpeed/issues/8432",
                    .symptom = "After the first routine fp16 overflow, Muon skips every step, whatever the loss scale.",
                    .cause = "The gradient enters the momentum before the test for overflow, which sees the update."};
  constexpr int kBatches = 4;
  // The gradient overflows fp16 at the first scale, 65536, and fits at the next.
  const Values diagonal = {1, 1.5};
  const Values elements = diagonal_matrix(diagonal, 2);
  const auto observe = [](Run& run, const Matrix& model, const at::Tensor& momentum, double scale) {
    run.observe("steps applied", static_cast<double>(run.steps_applied()));
    run.observe("scale", scale);
    run.observe("the momentum is finite", momentum.isfinite().all());
    run.observe("weight", model.w);
  };

  Check& check = failure.add("training_goes_on_after_an_overflow", Recipe::kModelled);
  check.expect = [=](Expect& expect) {
    expect.equal("steps applied", kBatches - 1);
    expect.equal("scale", 32768);
    expect.equal("the momentum is finite", 1);
    expect.values("weight", diagonal_matrix(exact_step(diagonal, kBatches - 1), 2), kIterationInBf16);
  };
  check.reported = [=](Run& run) {
    const Matrix model(run, {2, 2}, at::kHalf);
    const at::Tensor momentum = at::zeros_like(model.w);
    double scale = 65536;
    for (int batch = 0; batch < kBatches; ++batch) {
      const at::Tensor grad = torch::autograd::grad({model.loss_of(elements) * scale}, {model.w})[0];
      const at::Tensor update = deepspeed_update(grad, momentum, 0.95);
      const bool applied = update.isfinite().all().item<bool>();
      run.record({.loss = 1, .scale = scale, .applied = applied});
      if (applied) {
        model.w.detach().sub_(update / scale);
      } else {
        scale /= 2;
      }
    }
    observe(run, model, momentum, scale);
  };
  check.symptom = {.violates = {"steps applied", "scale", "the momentum is finite", "weight"},
                   .shows = [](Expect& shown) { shown.equal("steps applied", 0); }};
  check.fixed = [=](Run& run) {
    Matrix model(run, {2, 2}, at::kHalf);
    Muon optimizer(model.named_parameters(), {.lr = 1, .weight_decay = 0});
    Trainer trainer = trainer_for(run, model, optimizer, model.loss_function());
    trainer.fit(std::vector<Batch>(kBatches, gradient(elements)));
    observe(run, model, momentum_of(optimizer), trainer.scaler().get_scale());
  };
  const auto by_hand = [=](Run& run) {
    const Matrix model(run, {2, 2}, at::kHalf);
    Muon optimizer(model.named_parameters(), {.lr = 1, .weight_decay = 0});
    GradScaler scaler(run.device());
    for (int batch = 0; batch < kBatches; ++batch) scaled_step(run, scaler, optimizer, model.loss_of(elements));
    observe(run, model, momentum_of(optimizer), scaler.get_scale());
  };
  check.also.push_back({.name = "a hand-written loop", .arm = by_hand});
}

}  // namespace ampguard::harness
