#include "harness/case.h"
#include "harness/upstream/lightning_loop.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/Lightning-AI/pytorch-lightning/issues/5243",
                    .symptom = "Distributed training freezes when one rank drops a batch by returning no loss.",
                    .cause = "Presumably that rank never joins the reduction that the others have entered."};
  const auto batches = [](const Run& run) {
    return std::vector<Batch>{gradient({1}), run.rank() == 1 ? no_loss() : gradient({1}), gradient({1})};
  };

  Check& check = failure.add("the_mean_is_over_the_other_ranks", Recipe::kModelled);
  check.ranks = 2;
  check.expect = [](Expect& expect) { expect.values("weight", {-3}); };
  check.reported = [=](Run& run) {
    const Scripted model(run, {0});
    torch::optim::SGD optimizer(model.parameters(), 1);
    upstream::LightningLoop loop(run, optimizer, model.loss_function(),
                                 {.precision = at::kFloat, .no_step_without_loss = true});
    loop.train_epoch(batches(run));
    run.ranks()->barrier();
    run.observe("weight", model.w);
  };
  check.symptom = {.hangs = true};
  check.fixed = [=](Run& run) {
    Scripted model(run, {0});
    SGD optimizer(model.named_parameters(), {.lr = 1});
    train(run, model, optimizer, batches(run));
    run.observe("weight", model.w);
  };
}

}  // namespace ampguard::harness
