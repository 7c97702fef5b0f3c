#include "harness/case.h"
#include "harness/upstream/lightning_loop.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/Lightning-AI/pytorch-lightning/issues/4151",
                    .symptom = "Gradient norms that a hook logs are huge in fp16, and ordinary in fp32.",
                    .cause = "The hook that follows backward runs before the gradients are unscaled."};
  const std::vector<Batch> batches = {gradient({3, 4})};
  const auto log_norm = [](Run& run, const at::Tensor& values) { run.observe("logged norm", values.norm()); };

  Check& check = failure.add("the_logged_norm_has_no_scale", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.equal("logged norm", 5, {.relative = 1e-6});
    expect.values("weights", {-3, -4});
  };
  check.reported = [=](Run& run) {
    const Scripted model(run, {0, 0});
    torch::optim::SGD optimizer(model.parameters(), 1);
    const auto hook = [&] { log_norm(run, model.w.grad()); };
    upstream::LightningLoop(run, optimizer, model.loss_function(), {.after_backward = hook}).train_epoch(batches);
    run.observe("weights", model.w);
  };
  check.symptom = {.violates = {"logged norm"},
                   .shows = [](Expect& shown) { shown.equal("logged norm", 5 * 65536, {.relative = 1e-6}); }};
  check.fixed = [=](Run& run) {
    Scripted model(run, {0, 0});
    SGD optimizer(model.named_parameters(), {.lr = 1});
    const auto hook = [&](const NamedTensors& gradients) { log_norm(run, gradients["w"]); };
    train(run, model, optimizer, batches, {.precision = at::kHalf, .callbacks = {.before_step = hook}});
    run.observe("weights", model.w);
  };
  const auto own_calls = [=](Run& run) {
    const Scripted model(run, {0, 0});
    torch::optim::SGD optimizer(model.parameters(), 1);
    GradScaler scaler(run.device());
    scaler.scale(model.loss({3, 4})).backward();
    log_norm(run, model.w.grad());
    scaler.step(optimizer);
    scaler.update();
    run.observe("weights", model.w);
  };
  check.also.push_back({.name = "the report's own calls", .arm = own_calls});
}

}  // namespace ampguard::harness
