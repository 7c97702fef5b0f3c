#include "harness/case.h"
#include "harness/upstream/fused_scaling.h"

namespace ampguard::harness {
namespace {

// In its deterministic mode LibTorch fills new memory with NaN, so that the outcome does not depend on what lay there.
at::Tensor uninitialised_like(const at::Tensor& weight) {
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  const at::Tensor memory = at::empty(weight.sizes());
  at::globalContext().setDeterministicAlgorithms(false, /*warn_only=*/false);
  return memory.to(weight.device());
}

}  // namespace

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/LibreYOLO/libreyolo/pull/771",
      .symptom =
          "With fused SGD, a routine overflow at the start of a run spoils the momentum, and the loss turns NaN.",
      .cause =
          "The first step allocates the momentum and leaves it to the kernel to fill, which a skipped one never does."};
  const auto three_batches = [](Run& run, const Scripted& model, const std::function<void(const at::Tensor&)>& step) {
    for (const double each : {HUGE_VAL, 1.0, 1.0}) step(model.loss({each}));
    run.observe("weight", model.w);
  };

  Check& check = failure.add("momentum_starts_at_the_first_applied_step", Recipe::kModelled);
  check.expect = [](Expect& expect) { expect.values("weight", {-2.5}); };  // The steps are 1 and 1 + 0.5.
  check.reported = [=](Run& run) {
    const Scripted model(run, {0});
    at::Tensor momentum;
    const auto fused_sgd = [&](const at::Tensor& scale, const at::Tensor& found_inf) {
      const bool is_first_step = !momentum.defined();
      if (is_first_step) momentum = uninitialised_like(model.w);
      at::_fused_sgd_({model.w}, {model.w.grad()}, {momentum}, /*weight_decay=*/0, /*momentum=*/0.5, /*lr=*/1.0,
                      /*dampening=*/0, /*nesterov=*/false, /*maximize=*/false, is_first_step, scale, found_inf);
    };
    upstream::FusedScaling scaler(run);
    three_batches(run, model, [&](const at::Tensor& loss) { scaler.iterate(model.w, loss, fused_sgd); });
  };
  check.symptom = {.violates = {"weight"}, .shows = [](Expect& shown) { shown.values("weight", {NAN}); }};
  check.fixed = [=](Run& run) {
    const Scripted model(run, {0});
    SGD optimizer(model.named_parameters(), {.lr = 1, .momentum = 0.5});
    GradScaler scaler(run.device());
    three_batches(run, model, [&](const at::Tensor& loss) { scaled_step(run, scaler, optimizer, loss); });
  };
}

}  // namespace ampguard::harness
