#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/pull/1305",
                    .symptom = "SGD cannot apply weight decay to an embedding whose gradient is sparse.",
                    .cause = "The dense weights are added to the sparse gradient, and LibTorch has no such addition."};
  const auto table_for = [](const Run& run) {
    return nn::Embedding(nn::EmbeddingOptions(3, 1).sparse(true)._weight(column(run, {4, 4, 4})));
  };
  const auto step = [](Run& run, nn::Embedding table, torch::optim::Optimizer& optimizer) {
    plain_step(run, optimizer, table(run.tensor({1, 1, 2}, at::kLong)).sum());
    run.observe("table", table->weight);
  };

  Check& check = failure.add("every_row_decays", Recipe::kStock);
  // The decay takes 1 from each row, and each look-up takes another 0.5.
  check.expect = [](Expect& expect) { expect.values("table", {3, 2, 2.5}); };
  check.reported = [=](Run& run) {
    const nn::Embedding table = table_for(run);
    torch::optim::SGD optimizer(table->parameters(), torch::optim::SGDOptions(0.5).weight_decay(0.5));
    step(run, table, optimizer);
  };
  check.symptom = {.error = "add(sparse, dense) is not supported"};
  check.fixed = [=](Run& run) {
    const nn::Embedding table = table_for(run);
    SGD optimizer(table->parameters(), {.lr = 0.5, .weight_decay = 0.5});
    step(run, table, optimizer);
  };
}

}  // namespace ampguard::harness
