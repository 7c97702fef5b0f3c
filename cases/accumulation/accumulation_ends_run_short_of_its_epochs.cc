#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/huggingface/transformers/issues/33455",
                    .symptom = "Under accumulation, training ends before it has done the epochs that were asked for.",
                    .cause = "The epochs are turned into a number of steps, with each epoch's share rounded down."};
  static constexpr int64_t kEpochs = 3;
  static constexpr int64_t kBatches = 5;
  static constexpr int64_t kWindow = 2;
  const auto with = [](const std::function<void(Run&, nn::Module&, const LossFunction&)>& fit) -> Arm {
    return [=](Run& run) {
      Scripted model(run, {0});
      int64_t trained = 0;
      fit(run, model, [&](const Batch&) {
        ++trained;
        return model.loss({1});
      });
      run.observe("batches trained", trained);
    };
  };

  Check& check = failure.add("every_epoch_is_whole", Recipe::kModelled);
  check.expect = [](Expect& expect) { expect.equal("batches trained", kEpochs * kBatches); };
  check.reported = with([](Run& run, nn::Module& model, const LossFunction& loss) {
    torch::optim::SGD optimizer(model.parameters(), 1);
    const int64_t steps = kEpochs * (kBatches / kWindow);
    // Windows run on from one epoch into the next.
    for (int64_t seen = 1; seen <= kEpochs * kBatches && run.steps_applied() < steps; ++seen) {
      (loss({}).value().mean / kWindow).backward();
      if (seen % kWindow != 0) continue;
      optimizer.step();
      optimizer.zero_grad();
      run.record({.loss = std::nullopt, .applied = true});
    }
  });
  check.symptom = {.violates = {"batches trained"}, .shows = [](Expect& shown) { shown.equal("batches trained", 12); }};
  check.fixed = with([](Run& run, nn::Module& model, const LossFunction& loss) {
    SGD optimizer(model.named_parameters(), {.lr = 1});
    trainer_for(run, model, optimizer, loss, {.accumulate = kWindow})
        .fit(std::vector<Batch>(kBatches), {.epochs = kEpochs});
  });
}

}  // namespace ampguard::harness
