#include "harness/case.h"
#include "harness/upstream/lightning_loop.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/huggingface/transformers/issues/24725",
      .symptom = "Accumulating micro-batches of different lengths gives another gradient than one large batch does.",
      .cause = "Each micro-batch's loss is a mean over its own tokens, and the means weigh the same."};
  const std::vector<Batch> window = {gradient({4}, /*count=*/1), gradient({0}, /*count=*/3)};

  Check& check = failure.add("each_token_weighs_the_same", Recipe::kModelled);
  check.expect = [](Expect& expect) { expect.values("weight", {-1}); };
  check.reported = [=](Run& run) {
    const Scripted model(run, {0});
    torch::optim::SGD optimizer(model.parameters(), 1);
    upstream::LightningLoop(run, optimizer, model.loss_function(), {.accumulate = 2}).train_epoch(window);
    run.observe("weight", model.w);
  };
  check.symptom = {.violates = {"weight"}, .shows = [](Expect& shown) { shown.values("weight", {-2}); }};
  check.fixed = [=](Run& run) {
    Scripted model(run, {0});
    SGD optimizer(model.named_parameters(), {.lr = 1});
    train(run, model, optimizer, window, {.precision = at::kHalf, .accumulate = 2});
    run.observe("weight", model.w);
  };
}

}  // namespace ampguard::harness
