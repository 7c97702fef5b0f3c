#include "harness/case.h"
#include "harness/upstream/python_scaler.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/huggingface/accelerate/issues/641",
      .symptom = "Clipping after each micro-batch of a window makes mixed-precision training fail.",
      .cause =
          "Presumably the clipping helper unscales a partial sum, which may be done once, when the window is whole."};
  const Values gradients = {20, -19};  // Their mean, 0.5, is within the limit of 1.
  const auto clip_each_micro_batch = [=](Run& run, const Scripted& model, torch::optim::Optimizer& optimizer,
                                         auto& scaler, bool unscales) {
    for (const double each : gradients) {
      scaler.scale(model.loss({each}) / 2).backward();
      if (unscales) scaler.unscale(optimizer);
      nn::utils::clip_grad_norm_(model.parameters(), 1);
    }
    scaler.step(optimizer);
    run.observe("weight", model.w);
  };
  const Symptom refusal = {.error = "unscale_() has already been called"};
  const Symptom wrong_way = {.violates = {"weight"},
                             .shows = [](Expect& shown) { shown.values("weight", {1}, {.absolute = 1e-6}); }};

  for (const bool scaled : {true, false}) {
    Check& check = failure.add(scaled ? "with_a_scale" : "with_no_scale", Recipe::kModelled);
    check.expect = [](Expect& expect) { expect.values("weight", {-0.5}); };
    check.reported = [=](Run& run) {
      const Scripted model(run, {0});
      torch::optim::SGD optimizer(model.parameters(), 1);
      upstream::PythonScaler scaler(run, {.init_scale = scaled ? 8.0 : 1.0});
      clip_each_micro_batch(run, model, optimizer, scaler, /*unscales=*/scaled);
    };
    check.symptom = scaled ? refusal : wrong_way;
    check.fixed = [=](Run& run) {
      Scripted model(run, {0});
      SGD optimizer(model.named_parameters(), {.lr = 1, .max_grad_norm = 1});
      train(run, model, optimizer, {gradient({gradients[0]}), gradient({gradients[1]})},
            {.accumulate = 2, .scaler = {{.init_scale = 8, .enabled = scaled}}});
      run.observe("weight", model.w);
    };
    const auto own_calls = [=](Run& run) {
      const Scripted model(run, {0});
      SGD optimizer(model.named_parameters(), {.lr = 1});
      GradScaler scaler(run.device(), {.init_scale = 8, .enabled = scaled});
      clip_each_micro_batch(run, model, optimizer, scaler, /*unscales=*/true);
    };
    check.also.push_back({.name = "the report's own calls", .arm = own_calls, .refusal = "backward() after unscale()"});
  }
}

}  // namespace ampguard::harness
