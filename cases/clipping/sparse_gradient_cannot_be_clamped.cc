#include "harness/case.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/allenai/allennlp/pull/2312",
                    .symptom = "Clipping by value throws if a parameter has a sparse gradient.",
                    .cause = "LibTorch cannot clamp a sparse tensor."};
  // Row 1 is looked up twice. Each of its entries is within the limit of 1, and their sum is not.
  const auto loss_of = [](const Run& run, const nn::Embedding& table) {
    return (table.ptr()->forward(run.tensor({1, 1, 2}, at::kLong)) * 0.75).sum();
  };
  const auto table_for = [](const Run& run) {
    return nn::Embedding(nn::EmbeddingOptions(3, 1).sparse(true)._weight(column(run, {0, 0, 0})));
  };

  Check& check = failure.add("rows_are_summed_and_then_clamped", Recipe::kStock);
  check.expect = [](Expect& expect) { expect.values("table", {0, -1, -0.75}); };
  const auto clamp_and_step = [=](Run& run, const nn::Embedding& table, torch::optim::Optimizer& optimizer) {
    loss_of(run, table).backward();
    nn::utils::clip_grad_value_(table->parameters(), 1);
    optimizer.step();
    run.observe("table", table->weight);
  };
  check.reported = [=](Run& run) {
    const nn::Embedding table = table_for(run);
    torch::optim::SGD optimizer(table->parameters(), 1);
    clamp_and_step(run, table, optimizer);
  };
  check.symptom = {.error = "Could not run 'aten::clamp"};
  const auto by_trainer = [=](Run& run, const nn::Embedding& table, torch::optim::Optimizer& optimizer) {
    const auto loss = [&](const Batch& /*batch*/) { return loss_of(run, table); };
    trainer_for(run, *table.ptr(), optimizer, loss, {.precision = at::kHalf, .max_grad_value = 1}).train_batch({});
    run.observe("table", table->weight);
  };
  check.fixed = [=](Run& run) {
    const nn::Embedding table = table_for(run);
    SGD optimizer(table->named_parameters(), {.lr = 1});
    by_trainer(run, table, optimizer);
  };
  check.also.push_back({.name = "LibTorch's optimizer, whose gradient stays sparse", .arm = [=](Run& run) {
                          const nn::Embedding table = table_for(run);
                          torch::optim::SGD optimizer(table->parameters(), 1);
                          by_trainer(run, table, optimizer);
                        }});
  const auto in_a_loop = [=](Run& run) {
    const nn::Embedding table = table_for(run);
    SGD optimizer(table->named_parameters(), {.lr = 1, .max_grad_value = 1});
    plain_step(run, optimizer, loss_of(run, table));
    run.observe("table", table->weight);
  };
  check.also.push_back({.name = "the report's loop, with the optimizer's clipping", .arm = in_a_loop});
  // LibTorch's own function still meets LibTorch's own refusal.
  const auto own_calls = [=](Run& run) {
    const nn::Embedding table = table_for(run);
    SGD optimizer(table->named_parameters(), {.lr = 1});
    clamp_and_step(run, table, optimizer);
  };
  check.also.push_back({.name = "the report's own calls", .arm = own_calls, .refusal = check.symptom.error});
}

}  // namespace ampguard::harness
