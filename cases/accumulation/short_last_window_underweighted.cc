#include "harness/case.h"
#include "harness/upstream/lightning_loop.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/Lightning-AI/pytorch-lightning/issues/19987",
                    .symptom = "An epoch's last update is too small when its batches do not fill the last window.",
                    .cause = "Presumably the leftover batches are divided by the length of a full window."};
  const std::vector<Batch> epoch(5, gradient({1}));

  Check& check = failure.add("it_has_full_weight", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.equal("steps applied", 2);
    expect.values("weight", {-2});
  };
  check.reported = [=](Run& run) {
    const Scripted model(run, {0});
    torch::optim::SGD optimizer(model.parameters(), 1);
    upstream::LightningLoop(run, optimizer, model.loss_function(), {.accumulate = 4}).train_epoch(epoch);
    run.observe("steps applied", run.steps_applied());
    run.observe("weight", model.w);
  };
  check.symptom = {.violates = {"weight"}, .shows = [](Expect& shown) { shown.values("weight", {-1.25}); }};
  check.fixed = [=](Run& run) {
    Scripted model(run, {0});
    SGD optimizer(model.named_parameters(), {.lr = 1});
    train(run, model, optimizer, epoch, {.precision = at::kHalf, .accumulate = 4});
    run.observe("steps applied", run.steps_applied());
    run.observe("weight", model.w);
  };
}

}  // namespace ampguard::harness
