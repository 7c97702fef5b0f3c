#include "harness/case.h"
#include "harness/upstream/broadcast.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/pytorch/pytorch/issues/37246",
      .symptom = "The forward pass of an embedding with max_norm throws under DataParallel.",
      .cause = "It shortens rows in place, and the first replica's weight is a view that autograd guards."};
  // Each replica looks up another row of length 4, and neither the last.
  const auto run_through = [](Run& run, const std::function<at::Tensor(nn::Embedding, const at::Tensor&)>& look_up) {
    nn::Embedding table(nn::EmbeddingOptions(3, 4).max_norm(1));
    nn::init::constant_(table->weight, 2);
    table->to(run.device());
    const at::Tensor outputs = look_up(table, run.tensor({0, 1}, at::kLong));
    outputs.sum().backward();
    run.observe("outputs", outputs);
    run.observe("length of each row", table->weight.detach().norm(2, 1));
    run.observe("gradient of each row", table->weight.grad().mean(1));
  };

  Check& check = failure.add("the_model_gets_the_renormed_rows", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.values("outputs", Values(8, 0.5), {.absolute = 1e-6});
    expect.values("length of each row", {1, 1, 4}, {.absolute = 1e-6});
    expect.values("gradient of each row", {1, 1, 0});
  };
  check.reported = [=](Run& run) { run_through(run, upstream::embed_on_replicas); };
  check.symptom = {.error = "is a view and its base or another view of its base has been modified"};
  check.fixed = [=](Run& run) {
    run_through(run, [&](nn::Embedding table, const at::Tensor& indices) {
      return replicas_of(run, *table, 2, forward_of<nn::Embedding>).forward({indices})[0];
    });
  };
}

}  // namespace ampguard::harness
