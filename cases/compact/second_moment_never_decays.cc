#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  // The report is a request, and its thread disputes that the loss matters. This case shows one change that is lost.
  failure.report = {.url = "https://github.com/Nerogar/OneTrainer/issues/1005",
                    .symptom = "With bf16 weights, Adam's moments lose small changes, so the second one never decays.",
                    .cause = "The moments are bf16 too, and a bf16 number times 0.999 rounds back to itself."};
  static constexpr int kWeights = 1024;
  static constexpr int kSteps = 100;
  // One gradient fills the second moment, and zeros follow.
  const auto in_a_loop = [](Run& run, const Scripted& model, torch::optim::Optimizer& optimizer) {
    plain_step(run, optimizer, model.loss(Values(kWeights, 1)));
    const at::Tensor filled = adam_state(optimizer)["second_moment"].to(at::kDouble);
    for (int step = 0; step < kSteps; ++step) plain_step(run, optimizer, model.loss(Values(kWeights, 0)));
    const at::Tensor kept = adam_state(optimizer)["second_moment"] / filled;
    run.observe("mean share kept", kept.mean());
    run.observe("least share kept", kept.min());
  };
  const auto ours = [=](bool compact) {
    return [=](Run& run) {
      const Scripted model(run, Values(kWeights, 1), at::kBFloat16);
      Adam optimizer(model.named_parameters(), {.compact = compact});
      in_a_loop(run, model, optimizer);
    };
  };

  Check& check = failure.add("the_second_moment_decays_as_in_fp32", Recipe::kStock);
  // A stochastic rounding adds a variance of at most 0.001 * 2^-7. So one share has a standard deviation of at most
  // 0.028, and the mean one of 0.0009. Each bound is more than five of those away.
  check.expect = [](Expect& expect) {
    expect.equal("mean share kept", std::pow(0.999, kSteps), {.absolute = 0.005});
    expect.above("least share kept", 0.75);
  };
  check.reported = [=](Run& run) {
    const Scripted model(run, Values(kWeights, 1), at::kBFloat16);
    torch::optim::Adam optimizer(model.parameters());
    in_a_loop(run, model, optimizer);
  };
  check.symptom = {.violates = {"mean share kept"}, .shows = [](Expect& shown) { shown.equal("mean share kept", 1); }};
  check.fixed = ours(/*compact=*/true);
  check.also.push_back({.name = "default options", .arm = ours(/*compact=*/false)});
}

}  // namespace ampguard::harness
