#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/pytorch/issues/47513",
      .symptom = "With a negative metric, a plateau schedule takes a worse result for an improvement.",
      .cause = "The bar is the best result times 1 - threshold, which lies above a negative best and not below it."};
  // These are the report's two results. The second is worse, and there is no patience.
  const auto two_results = [](Run& run, const Scripted& model, torch::optim::Optimizer& optimizer, auto& plateau) {
    plateau.step(-1.0F);
    plateau.step(-0.95F);
    plain_step(run, optimizer, model.loss({1}));
    run.observe("rate", optimizer.param_groups()[0].options().get_lr());
    run.observe("weight", model.w);
  };

  Check& check = failure.add("a_worse_result_lowers_the_rate", Recipe::kStock);
  check.expect = [](Expect& expect) {
    expect.equal("rate", 0.01, {.relative = 1e-6});
    expect.values("weight", {-0.01}, {.relative = 1e-6});
  };
  check.reported = [=](Run& run) {
    using Plateau = torch::optim::ReduceLROnPlateauScheduler;
    const Scripted model(run, {0});
    torch::optim::SGD optimizer(model.parameters(), 0.1);
    Plateau plateau(optimizer, Plateau::min, /*factor=*/0.1F, /*patience=*/0, /*threshold=*/0.1);
    two_results(run, model, optimizer, plateau);
  };
  check.symptom = {.violates = {"rate", "weight"}, .shows = [](Expect& shown) { shown.equal("rate", 0.1); }};
  const PlateauOptions options = {.factor = 0.1, .patience = 0, .threshold = 0.1};
  check.fixed = [=](Run& run) {
    const Scripted model(run, {0});
    SGD optimizer(model.named_parameters(), {.lr = 0.1});
    ReduceOnPlateau plateau(optimizer, options);
    two_results(run, model, optimizer, plateau);
  };
  const auto with_libtorchs_optimizer = [=](Run& run) {
    const Scripted model(run, {0});
    torch::optim::SGD optimizer(model.parameters(), 0.1);
    ReduceOnPlateau plateau(optimizer, options);
    two_results(run, model, optimizer, plateau);
  };
  check.also.push_back({.name = "LibTorch's optimizer", .arm = with_libtorchs_optimizer});
}

}  // namespace ampguard::harness
