#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/warner-benjamin/optimi/issues/7",
                    .symptom = "An fp32 model that goes on training in bf16 with Kahan summation loses its low bits.",
                    .cause = "The cast drops them, and the compensation that could hold them starts at zero."};
  // The cast rounds the first weight towards zero, and the second away from it. One step then adds the rate to each,
  // which is exact in fp32, and takes the first past the midpoint between 1 and the next bf16 number.
  const Values initial = {1.003F, -1.006F};
  static constexpr double kRate = 0x1p-9;
  const auto one_step = [](Run& run, const Scripted& model, SGD& optimizer) {
    plain_step(run, optimizer, model.loss({-1, -1}));
    run.observe("weights", model.w);
    run.observe("with their low bits", optimizer.master_weights()["w"]);
  };
  const auto by_casting = [=](bool compact) {
    return [=](Run& run) {
      Scripted model(run, initial);
      SGD optimizer(model.named_parameters(), {.lr = kRate, .compact = compact});
      cast_weights(model, at::kBFloat16);
      one_step(run, model, optimizer);
    };
  };

  Check& check = failure.add("training_goes_on_from_the_fp32_weights", Recipe::kModelled);
  check.expect = [=](Expect& expect) {
    expect.values("weights", {1 + 0x1p-7, -1 - 0x1p-7});
    expect.values("with their low bits", {initial[0] + kRate, initial[1] + kRate});
  };
  check.reported = [=](Run& run) {
    const at::Tensor cast = run.tensor(initial).to(at::kBFloat16);
    const at::Tensor compensation = at::zeros_like(cast) + kRate;
    const at::Tensor weights = cast + compensation;
    compensation.add_(cast - weights);
    run.observe("weights", weights);
    run.observe("with their low bits", weights.to(at::kFloat) + compensation);
  };
  check.symptom = {.violates = {"weights", "with their low bits"}, .shows = [](Expect& shown) {
                     shown.values("with their low bits", {1 + kRate, -1 - 0x1p-7 + kRate});
                   }};
  check.fixed = by_casting(/*compact=*/true);
  check.also.push_back({.name = "default options", .arm = by_casting(/*compact=*/false)});
  // The report asks for this way: the model is cast first, and the low bits come from an fp32 checkpoint.
  const auto by_loading = [=](Run& run) {
    const Scripted model(run, initial, at::kBFloat16);
    SGD optimizer(model.named_parameters(), {.lr = kRate, .compact = true});
    optimizer.load_weights({{"w", run.tensor(initial)}});
    one_step(run, model, optimizer);
  };
  check.also.push_back({.name = "load_weights() after the cast", .arm = by_loading});
}

}  // namespace ampguard::harness
