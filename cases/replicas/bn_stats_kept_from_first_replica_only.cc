#include "harness/case.h"
#include "harness/upstream/naive_parallel.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {.url = "https://github.com/pytorch/pytorch/issues/1051",
                    .symptom = "BatchNorm's running statistics reflect only the first replica's rows.",
                    .cause = "What the other replicas write into their buffers is thrown away."};
  const Values rows = {0, 2, 10, 12};
  const auto observe = [](Run& run, nn::BatchNorm1d norm) {
    run.observe("running mean", norm->running_mean);
    run.observe("batches tracked", norm->num_batches_tracked);
  };

  Check& check = failure.add("all_replicas_count", Recipe::kModelled);
  check.expect = [](Expect& expect) {
    expect.values("running mean", {0.6}, {.absolute = 1e-6});
    expect.values("batches tracked", {1});
  };
  check.reported = [=](Run& run) {
    nn::BatchNorm1d norm = batch_norm_layer(run);
    upstream::naive_parallel(*norm, 2, forward_of<nn::BatchNorm1d>, {column(run, rows)});
    observe(run, norm);
  };
  check.symptom = {.violates = {"running mean"},
                   .shows = [](Expect& shown) { shown.values("running mean", {0.1}, {.absolute = 1e-6}); }};
  check.fixed = [=](Run& run) {
    nn::BatchNorm1d norm = batch_norm_layer(run);
    replicas_of(run, *norm, 2, forward_of<nn::BatchNorm1d>).forward({column(run, rows)});
    observe(run, norm);
  };
}

}  // namespace ampguard::harness
