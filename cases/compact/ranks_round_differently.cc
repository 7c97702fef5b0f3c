#include "cases/compact/stochastic_adam.h"
#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/Koratahiu/Advanced_Optimizers/issues/7",
                    .symptom = "With stochastic rounding, ranks that have the same gradients get different weights.",
                    .cause = "The rounding draws from the default generator, which is in another state on each rank."};
  static constexpr int kWeights = 32;
  static constexpr int kSteps = 4;
  static constexpr double kRate = 0.1;
  // Under a constant gradient Adam moves by the rate. Each step may be off by a gap of 2^-8, and by 2% of the rate.
  const auto trained = [](Expect& expect) {
    expect.values("weights", Values(kWeights, 1 - (kSteps * kRate)), {.absolute = kSteps * (0x1p-8 + (0.02 * kRate))});
  };
  // In every arm each rank has a seed of its own, as it needs for dropout.
  const auto ours = [](bool compact) {
    return [=](Run& run) {
      torch::manual_seed(run.rank());
      Scripted model(run, Values(kWeights, 1), at::kBFloat16);
      AdamW optimizer(model.named_parameters(), {.lr = kRate, .weight_decay = 0, .compact = compact});
      train(run, model, optimizer, std::vector<Batch>(kSteps, gradient(Values(kWeights, 1))));
      // The masters show a difference long before the bf16 weights do.
      run.observe("weights", optimizer.master_weights()["w"]);
    };
  };

  Check& check = failure.add("the_replicas_stay_equal", Recipe::kModelled);
  check.ranks = 2;
  check.expect = [=](Expect& expect) {
    trained(expect);
    expect.same_on_all_ranks("weights");
  };
  // In the release that has this bug, the update is computed in bf16 and only the weights are rounded stochastically.
  // The arm runs on the CPU, as the witness does, because a GPU rounds bf16 arithmetic in other places.
  check.reported = [](Run& run) {
    torch::manual_seed(run.rank());
    at::Tensor weights = at::ones({kWeights}, at::kBFloat16);
    const at::Tensor ones = at::ones_like(weights);
    at::Tensor first = at::zeros_like(weights);
    at::Tensor second = at::zeros_like(weights);
    for (int step = 1; step <= kSteps; ++step) {
      first = (first * 0.9).add(ones, 0.1);
      second = (second * 0.999).addcmul(ones, ones, 0.001);
      const at::Tensor size = second.sqrt() / std::sqrt(1 - std::pow(0.999, step));
      const at::Tensor update = first / size * (kRate / (1 - std::pow(0.9, step)));
      weights = upstream::rounded_stochastically(weights.to(at::kFloat) - update, at::detail::getDefaultCPUGenerator());
    }
    run.observe("weights", weights);
  };
  check.symptom = {.violates = {"weights"}, .shows = trained};
  check.fixed = ours(/*compact=*/true);
  check.also.push_back({.name = "default options", .arm = ours(/*compact=*/false)});
}

}  // namespace ampguard::harness
