#include "harness/case.h"

namespace ampguard::harness {

// The reported kernel needs its maker's card, so the witness is another package: PyTorch's AdamW casts a beta1 that is
// given as a tensor to the parameter's type. The report's example is beta2, so the fixed arm is held to both.
AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/tenstorrent/tt-metal/issues/55935",
                    .symptom = "With bf16 weights, Adam silently runs with other betas than it was given.",
                    .cause = "A beta is cut to the parameter's type, which has no number between 0.9961 and 1."};
  // This beta1 becomes 1 - 2^-8, whether it is truncated, as in the report, or rounded, as in the witness.
  static constexpr double kBeta1 = 0.998;
  static constexpr double kBeta2 = 0.999;
  const auto ours = [](bool compact) {
    return [=](Run& run) {
      const Scripted model(run, {0}, at::kBFloat16);
      AdamW optimizer(model.named_parameters(), {.lr = 1, .betas = {kBeta1, kBeta2}, .compact = compact});
      plain_step(run, optimizer, model.loss({1}));
      const NamedTensors state = adam_state(optimizer);
      run.observe("first moment", state["first_moment"]);
      run.observe("second moment", state["second_moment"]);
      run.observe("weight", model.w);
    };
  };

  Check& check = failure.add("the_first_step_has_the_given_betas", Recipe::kModelled);
  // The tolerance is one gap between bf16 numbers. Adam's first step moves a weight by the rate.
  check.expect = [](Expect& expect) {
    expect.values("first moment", {1 - kBeta1}, {.relative = 0x1p-7});
    expect.values("second moment", {1 - kBeta2}, {.relative = 0x1p-7});
    expect.values("weight", {-1}, {.relative = 0x1p-7});
  };
  // The corrections of the bias use the betas as they were given.
  check.reported = [](Run& run) {
    const at::Tensor gradient = run.tensor({1}, at::kBFloat16);
    const at::Tensor first = gradient * (1 - run.tensor({kBeta1}, at::kBFloat16));
    const at::Tensor second = gradient.square() * (1 - kBeta2);
    run.observe("first moment", first);
    run.observe("second moment", second);
    run.observe("weight", -first / (1 - kBeta1) / (second.sqrt() / std::sqrt(1 - kBeta2)));
  };
  check.symptom = {.violates = {"first moment", "weight"},
                   .shows = [](Expect& shown) { shown.values("first moment", {0x1p-8}); }};
  check.fixed = ours(/*compact=*/true);
  check.also.push_back({.name = "default options", .arm = ours(/*compact=*/false)});
}

}  // namespace ampguard::harness
