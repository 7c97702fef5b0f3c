#include "harness/case.h"
#include "harness/upstream/distributed.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/2584",
                    .symptom = "Models that fit only a few rows on each device train worse with BatchNorm.",
                    .cause = "Each device normalises by the mean and variance of its own rows."};
  const Values all_rows = {0, 2, 10, 12};
  // Under a plain sum the gradient of the rows would be zero, whatever the statistics.
  const auto pass = [](auto norm, const at::Tensor& given) {
    norm->to(given.device());
    const at::Tensor rows = given.clone().requires_grad_();
    const at::Tensor outputs = norm->forward(rows);
    outputs.exp().sum().backward();
    return NamedTensors{{"outputs", outputs.detach()}, {"gradient", rows.grad()}, {"running mean", norm->running_mean}};
  };
  const auto on_each_ranks_rows = [=](Run& run, auto norm) {
    NamedTensors seen = pass(norm, column(run, all_rows).chunk(2).at(run.rank()));
    for (const char* name : {"outputs", "gradient"})
      seen[name] = upstream::gather_shards(run, seen[name].flatten()).unsqueeze(1);
    run.observe("pass", seen);
  };

  Check& check = failure.add("all_ranks_make_one_batch", Recipe::kStock);
  check.ranks = 2;
  check.expect = [=](Expect& expect) {
    const at::Tensor rows = torch::tensor(all_rows, at::kFloat).unsqueeze(1);
    expect.equal("pass", pass(nn::BatchNorm1d(1), rows), {.absolute = 1e-5});
  };
  check.reported = [=](Run& run) { on_each_ranks_rows(run, nn::BatchNorm1d(1)); };
  check.symptom = {.violates = {"pass: outputs", "pass: gradient", "pass: running mean"}};
  check.fixed = [=](Run& run) { on_each_ranks_rows(run, SyncBatchNorm(nn::BatchNormOptions(1), run.ranks())); };
}

}  // namespace ampguard::harness
