#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/Lightning-AI/pytorch-lightning/issues/17207",
      .symptom = "Under accumulation, validations that should come every few steps drift to later ones.",
      .cause = "The interval is counted in batches, and each epoch's short last window makes a step of fewer."};
  static constexpr int64_t kBatches = 5;
  static constexpr int64_t kWindow = 2;
  static constexpr int64_t kEvery = 2;
  static constexpr int64_t kSteps = 7;
  // `fit` returns how many steps had been taken at each validation.
  const auto with = [](const std::function<Values(Run&, nn::Module&, const LossFunction&, const Batch&)>& fit) -> Arm {
    return [=](Run& run) {
      nn::Linear model = scalar_layer(run, 0);
      const auto loss = [&](const Batch& batch) { return model(batch[0]).sum(); };
      run.observe("validated after steps", run.tensor(fit(run, *model, loss, {column(run, {1})})));
    };
  };

  Check& check = failure.add("it_keeps_to_its_steps", Recipe::kModelled);
  check.expect = [](Expect& expect) { expect.values("validated after steps", {2, 4, 6}); };
  check.reported = with([](Run& run, nn::Module& model, const LossFunction& loss, const Batch& batch) {
    torch::optim::SGD optimizer(model.parameters(), 1);
    Values validated;
    for (int64_t seen = 1; run.steps_applied() < kSteps; ++seen) {
      (loss(batch).value().mean / kWindow).backward();
      // The place is 0 for an epoch's last batch, which ends a window too.
      if (const int64_t place = seen % kBatches; place % kWindow == 0) {
        optimizer.step();
        optimizer.zero_grad();
        run.record({.loss = std::nullopt, .applied = true});
      }
      if (seen % (kEvery * kWindow) == 0) validated.push_back(static_cast<double>(run.steps_applied()));
    }
    return validated;
  });
  check.symptom = {.violates = {"validated after steps"},
                   .shows = [](Expect& shown) { shown.values("validated after steps", {2, 4, 7}); }};
  check.fixed = with([](Run& run, nn::Module& model, const LossFunction& loss, const Batch& batch) {
    SGD optimizer(model.named_parameters(), {.lr = 1});
    Values validated;
    const auto note = [&](const ValidationResult&) { validated.push_back(static_cast<double>(run.steps_applied())); };
    trainer_for(run, model, optimizer, loss, {.accumulate = kWindow, .callbacks = {.on_validation = note}})
        .fit(std::vector<Batch>(kBatches, batch),
             {.validation = std::vector<Batch>{batch}, .max_steps = kSteps, .validate_every = kEvery});
    // The run also scores the weights that it ends with, which is no part of the interval.
    validated.pop_back();
    return validated;
  });
}

}  // namespace ampguard::harness
