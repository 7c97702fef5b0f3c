#include "harness/case.h"
#include "harness/upstream/replay.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/96136",
                    .symptom = "BatchNorm's statistics differ between a checkpointed run and a plain one.",
                    .cause = "The replayed forward pass updates them a second time."};
  const auto observe = [](Run& run, nn::BatchNorm1d norm) {
    run.observe("running mean", norm->running_mean);
    run.observe("batches tracked", norm->num_batches_tracked);
  };

  Check& check = failure.add("the_replay_leaves_no_trace", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.values("running mean", {1}, {.absolute = 1e-6});
    expect.values("batches tracked", {1});
  };
  check.reported = [=](Run& run) {
    nn::BatchNorm1d norm = batch_norm_layer(run);
    const auto block = [&] { return norm(column(run, {9, 11})); };
    upstream::checkpointed_backward(run, at::kFloat, block, [](const at::Tensor& y) { return y.sum(); });
    observe(run, norm);
  };
  check.symptom = {.violates = {"running mean", "batches tracked"},
                   .shows = [](Expect& shown) { shown.values("running mean", {1.9}, {.absolute = 1e-6}); }};
  check.fixed = [=](Run& run) {
    nn::BatchNorm1d norm = batch_norm_layer(run);
    const auto block = [&](const Tensors& inputs) { return Tensors{norm(inputs[0])}; };
    recompute(*norm, block, {column(run, {9, 11})})[0].sum().backward();
    observe(run, norm);
  };
}

}  // namespace ampguard::harness
