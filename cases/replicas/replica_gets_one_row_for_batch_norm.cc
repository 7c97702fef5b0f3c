#include "harness/case.h"
#include "harness/upstream/naive_parallel.h"

namespace ampguard::harness {

AMPGUARD_CASE(failure) {
  failure.report = {
      .url = "https://github.com/fastai/fastai/issues/1352",
      .symptom = "Under DataParallel, BatchNorm throws at the end of an epoch.",
      .cause = "A short last batch leaves it one row. Splitting makes that so of batches of several rows too."};
  const auto run_through = [](Run& run, const ReplicaForward& pass) {
    nn::BatchNorm1d norm = batch_norm_layer(run);
    run.observe("outputs", pass(*norm, {column(run, {1, 2, 6})})[0]);
    run.observe("running mean", norm->running_mean);
    run.observe("batches tracked", norm->num_batches_tracked);
  };

  Check& check = failure.add("a_batch_that_fits_one_device_passes", Recipe::kModelled);
  check.reference = [=](Run& run) { run_through(run, forward_of<nn::BatchNorm1d>); };
  check.expect = [](Expect& expect) {
    expect.as_in_reference("outputs", {.absolute = 1e-6});
    expect.values("running mean", {0.3}, {.absolute = 1e-6});
    expect.values("batches tracked", {1});
  };
  check.reported = [=](Run& run) {
    run_through(run, [](nn::Module& norm, const Tensors& rows) {
      return upstream::naive_parallel(norm, 2, forward_of<nn::BatchNorm1d>, rows);
    });
  };
  check.symptom = {.error = "Expected more than 1 value per channel"};
  check.fixed = [=](Run& run) {
    run_through(run, [&](nn::Module& norm, const Tensors& rows) {
      return replicas_of(run, norm, 2, forward_of<nn::BatchNorm1d>).forward(rows);
    });
  };
}

}  // namespace ampguard::harness
