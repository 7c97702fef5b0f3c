#include "cases/compact/stochastic_adam.h"
#include "harness/case.h"

namespace ampguard::harness {

// The review of the reported change found this fault in its first draft. OneTrainer is not on PyPI, so the witness is
// another package, adv_optm, which took over OneTrainer's rounding and also seeds its generator only once.
AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/Nerogar/OneTrainer/pull/804",
                    .symptom = "With stochastic rounding, a resumed run differs from the one that went on.",
                    .cause = "The noise does not depend on the step, so a resume starts its sequence again."};
  static constexpr int kWeights = 32;
  static constexpr int kHalfway = 2;
  static constexpr double kRate = 0.1;
  // Under a constant gradient Adam moves by the rate. Each step may be off by a gap of 2^-8, and by 2% of the rate.
  const auto trained = [](Expect& expect) {
    expect.values("resumed weights", Values(kWeights, 1 - (2 * kHalfway * kRate)),
                  {.absolute = 2 * kHalfway * (0x1p-8 + (0.02 * kRate))});
  };
  // Only the weights and the optimizer's state go over. A Checkpoint would bring LibTorch's generators along too.
  const auto ours = [](bool compact) {
    return [=](Run& run) {
      const AdamWOptions options = {.lr = kRate, .weight_decay = 0, .compact = compact};
      const auto half_of_the_run = [&](const Scripted& model, AdamW& optimizer) {
        for (int step = 0; step < kHalfway; ++step) plain_step(run, optimizer, model.loss(Values(kWeights, 1)));
      };
      const Scripted model(run, Values(kWeights, 1), at::kBFloat16);
      AdamW optimizer(model.named_parameters(), options);
      half_of_the_run(model, optimizer);
      const NamedTensors weights = state_of(model);
      const NamedTensors state = optimizer.state_dict();
      half_of_the_run(model, optimizer);
      // The masters show a difference long before the bf16 weights do.
      run.observe("weights", optimizer.master_weights()["w"]);

      Scripted new_model(run, Values(kWeights, 0), at::kBFloat16);
      load_into(new_model, weights);
      AdamW new_optimizer(new_model.named_parameters(), options);
      new_optimizer.load_state_dict(state);
      half_of_the_run(new_model, new_optimizer);
      run.observe("resumed weights", new_optimizer.master_weights()["w"]);
    };
  };

  Check& check = failure.add("a_resume_is_exact", Recipe::kModelled);
  check.expect = [=](Expect& expect) {
    trained(expect);
    expect.same("resumed weights", "weights");
  };
  check.reported = [](Run& run) {
    upstream::StochasticAdam unbroken(run.tensor(Values(kWeights, 1), at::kBFloat16), kRate);
    for (int step = 0; step < kHalfway; ++step) unbroken.step(1);
    upstream::StochasticAdam resumed(unbroken.weights.clone(), kRate);
    resumed.state = unbroken.state;
    for (int step = 0; step < kHalfway; ++step) {
      unbroken.step(1);
      resumed.step(1);
    }
    run.observe("weights", unbroken.weights);
    run.observe("resumed weights", resumed.weights);
  };
  check.symptom = {.violates = {"resumed weights"}, .shows = trained};
  check.fixed = ours(/*compact=*/true);
  check.also.push_back({.name = "default options", .arm = ours(/*compact=*/false)});
}

}  // namespace ampguard::harness
