#include "harness/case.h"
#include "harness/upstream/python_scaler.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/lucidrains/lightweight-gan/issues/103",
                    .symptom = "Turning mixed precision on for a run that goes on from a checkpoint ends in an error.",
                    .cause = "A scaler that is off saves an empty state, which one that is on refuses to load."};
  // A job takes one step and returns its scale. The first has the scaler off, and the second turns it on.
  const auto scenario = [](Run& run, const auto& job) {
    Scripted first(run, {0});
    job(first, /*amp=*/false, /*resumed=*/false);
    Scripted model(run, {0});
    run.observe("scale", job(model, /*amp=*/true, /*resumed=*/true));
    run.observe("weight", model.w);
  };

  Check& check = failure.add("the_run_goes_on_at_a_fresh_scale", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.equal("scale", 65536);
    expect.values("weight", {-0.5});
  };
  check.reported = [=](Run& run) {
    Values saved_scaler;
    scenario(run, [&](Scripted& model, bool amp, bool resumed) {
      upstream::PythonScalerOptions options{.init_scale = amp ? 65536.0 : 1};
      if (resumed) torch::load(model.w, run.path("run"));
      if (resumed && amp) {
        TORCH_CHECK(!saved_scaler.empty(), "the source state dict is empty");
        options.init_scale = saved_scaler[0];
      }
      upstream::PythonScaler scaler(run, options);
      torch::optim::SGD optimizer(model.parameters(), 1);
      scaler.iterate(optimizer, model.loss({0.25}));
      torch::save(model.w, run.path("run"));
      saved_scaler = amp ? Values{scaler.get_scale()} : Values{};
      return scaler.get_scale();
    });
  };
  check.symptom = {.error = "source state dict is empty"};
  const auto with_a_checkpoint = [=](Run& run, const LoadOptions& allowed) {
    scenario(run, [&](Scripted& model, bool amp, bool resumed) {
      GradScaler scaler(run.device(), {.enabled = amp});
      SGD optimizer(model.named_parameters(), {.lr = 1});
      Checkpoint checkpoint;
      checkpoint.add("model", model).add("optimizer", optimizer).add("scaler", scaler);
      if (resumed) checkpoint.load(run.path("run"), allowed);
      scaled_step(run, scaler, optimizer, model.loss({0.25}));
      checkpoint.save(run.path("run"));
      return scaler.get_scale();
    });
  };
  check.fixed = [=](Run& run) { with_a_checkpoint(run, {.other_precision = true}); };
  check.also.push_back({.name = "the report's own calls",
                        .arm = [=](Run& run) { with_a_checkpoint(run, {}); },
                        .refusal = "load it with other_precision"});
}

}  // namespace ampguard::harness
