#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/141884",
                    .symptom = "A C++ parameter group that sets one option does not inherit the optimizer's others.",
                    .cause =
                        "Before 2.12, a group's options could not tell an unset field from its class's default, and "
                        "overrode them all."};
  const auto group_of = [](const Scripted& model) {
    auto options = std::make_unique<torch::optim::AdamOptions>();
    options->weight_decay(0.11);
    return torch::optim::OptimizerParamGroup(model.parameters(), std::move(options));
  };
  const auto step = [](Run& run, const Scripted& model, torch::optim::Optimizer& optimizer) {
    plain_step(run, optimizer, model.loss({1}));
    run.observe("rate", optimizer.param_groups().back().options().get_lr());
    run.observe("weight", model.w);
  };

  Check& check = failure.add("unset_options_are_inherited", Recipe::kStock);
  check.fixed_upstream_in = {2, 12};
  check.expect = [](Expect& expect) {
    expect.equal("rate", 0);
    expect.values("weight", {1});
  };
  check.reported = [=](Run& run) {
    const Scripted model(run, {1});
    torch::optim::Adam optimizer({group_of(model)}, /*defaults=*/0);
    step(run, model, optimizer);
  };
  check.symptom = {.violates = {"rate", "weight"},
                   .shows = [](Expect& shown) { shown.values("weight", {0.999}, {.absolute = 1e-6}); }};
  check.fixed = [=](Run& run) {
    const Scripted model(run, {1});
    Adam optimizer(Scripted(run, {0}).named_parameters(), {.lr = 0});
    optimizer.add_group(model.named_parameters(), {.weight_decay = 0.11}, "decayed.");
    step(run, model, optimizer);
  };
  const auto with_libtorchs_group = [=](Run& run) {
    const Scripted model(run, {1});
    Adam optimizer(Scripted(run, {0}).named_parameters(), {.lr = 0});
    optimizer.add_param_group(group_of(model));
    step(run, model, optimizer);
  };
  // add_param_group() merges such a group as LibTorch does, so before 2.12 only add_group() inherits.
  if (check.fixed_upstream_in <= std::pair(TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR)) {
    check.also.push_back({.name = "the report's own group", .arm = with_libtorchs_group});
  }
}

}  // namespace ampguard::harness
