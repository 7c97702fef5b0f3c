#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/Lightning-AI/pytorch-lightning/issues/21347",
      .symptom = "With SWA and BatchNorm, a run that has no limit on its epochs ends before its first step.",
      .cause = "SWA adds an epoch for BatchNorm to the limit, which turns the -1 that means no limit into 0."};
  static constexpr int64_t kSteps = 4;
  // Two epochs' worth of steps, with only their number to end the run.
  using Fit = std::function<void(Run&, nn::Module&, const LossFunction&, const std::vector<Batch>&)>;
  const auto with = [](const Fit& fit) -> Arm {
    return [=](Run& run) {
      nn::Sequential model(scalar_layer(run, 1), batch_norm_layer(run));
      const auto loss = [&](const Batch& batch) { return model->forward(batch[0]).mean(); };
      fit(run, *model, loss, {{column(run, {0, 2})}, {column(run, {2, 4})}});
      run.observe("steps applied", run.steps_applied());
      run.observe("bias", model->named_parameters()["1.bias"]);
    };
  };

  Check& check = failure.add("it_takes_all_its_steps", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.equal("steps applied", kSteps);
    expect.values("bias", {-3}, {.absolute = 1e-6});  // The epochs end at -2 and -4.
  };
  check.reported = with([](Run& run, nn::Module& model, const LossFunction& loss, const std::vector<Batch>& batches) {
    constexpr int64_t kNoLimit = -1;
    const auto is_batch_norm = [](const auto& module) { return module->template as<nn::BatchNorm1d>() != nullptr; };
    const int64_t epochs = kNoLimit + (std::ranges::any_of(model.children(), is_batch_norm) ? 1 : 0);
    torch::optim::SGD optimizer(model.parameters(), 1);
    for (int64_t epoch = 0; (epochs == kNoLimit || epoch < epochs) && run.steps_applied() < kSteps; ++epoch) {
      for (const Batch& batch : batches) plain_step(run, optimizer, loss(batch).value().mean);
    }
  });
  check.symptom = {.violates = {"steps applied", "bias"},
                   .shows = [](Expect& shown) { shown.equal("steps applied", 0); }};
  check.fixed = with([](Run& run, nn::Module& model, const LossFunction& loss, const std::vector<Batch>& batches) {
    SGD optimizer(model.named_parameters(), {.lr = 1});
    trainer_for(run, model, optimizer, loss, {.swa = SwaOptions{}}).fit(batches, {.max_steps = kSteps});
  });
}

}  // namespace ampguard::harness
